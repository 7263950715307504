"""Memory that runs on this machine have planned for but not yet taken, so that two never count it twice.

Each run keeps a file in a folder that all users share. A reservation counts only while its file is locked,
so it ends with its process. They are advice: if the folder cannot be used, planning goes on without.
"""

import contextlib
import fcntl
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from gpuplan.planner.hardware.host import RUNTIME_BYTES
from gpuplan.planner.hardware.types import Device, Hardware

LOCK_SECONDS = 10  # planning takes under one; a run that was suspended with the lock must not block others
HOST = "host"


def reservation_key(device: Device) -> str:
    return device.uuid if device.kind == "cuda" else HOST


class Reservations:
    """This run's own file, and its view of the others'."""

    def __init__(self) -> None:
        self.folder = Path(os.environ.get("GPUPLAN_CLAIMS_DIR") or "/tmp/gpuplan-claims")
        self._own: tuple[int, str] | None = None
        with contextlib.suppress(OSError):
            self.folder.mkdir()
            self.folder.chmod(0o1777)
        with contextlib.suppress(OSError):
            self._own = tempfile.mkstemp(".claim", f"{os.getpid()}-", self.folder)
            fcntl.flock(self._own[0], fcntl.LOCK_EX)
            os.fchmod(self._own[0], 0o644)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the machine-wide lock, so that one run at a time takes a snapshot, plans and reserves."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                deadline = time.monotonic() + LOCK_SECONDS
                while not _lock(folder, fcntl.LOCK_EX) and time.monotonic() < deadline:
                    time.sleep(0.02)
            yield

    def set(self, bytes_by_key: Mapping[str, int]) -> None:
        """Replace this run's reservations."""
        if self._own:
            with contextlib.suppress(OSError):  # one write of a fixed length, so a reader never sees half
                os.pwrite(self._own[0], json.dumps(bytes_by_key).encode().ljust(4096), 0)

    def release(self) -> None:
        if self._own:
            with contextlib.suppress(OSError):
                os.unlink(self._own[1])
            os.close(self._own[0])
            self._own = None

    def subtracted_from(self, hardware: Hardware) -> Hardware:
        """The machine, less what other runs have reserved."""
        claimed: Counter[str] = Counter()
        for path in self.folder.glob("*.claim"):
            if not self._own or str(path) != self._own[1]:
                claimed.update(_read_if_live(path))

        def left(device: Device) -> Device:
            taken = claimed[reservation_key(device)]
            if not taken:
                return device
            free = device.free_bytes - taken
            if device.kind == "cpu" and hardware.host:
                free = min(
                    device.free_bytes, (hardware.host.free_bytes - taken) // len(hardware.devices) - RUNTIME_BYTES
                )
            free = max(0, free)
            return replace(device, free_bytes=free, claimed_bytes=device.free_bytes - free)

        return replace(hardware, devices=tuple(map(left, hardware.devices)))


def _read_if_live(path: Path) -> dict[str, int]:
    """Another run's reservations, if it still holds their file. Anyone may have written it, so it is checked."""
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not _lock(file, fcntl.LOCK_SH):
                return {key: n for key, n in json.loads(os.read(file, 65536)).items() if type(n) is int and n > 0}
            if time.time() - os.fstat(file).st_mtime > 60:  # younger, it may be about to be locked
                path.unlink()
        finally:
            os.close(file)
    return {}


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
