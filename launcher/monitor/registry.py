"""Where a user's runs are found: a record and a socket for each, in a folder that only that user can enter.

A record holds no prompts and no answers. Those stay in the run's own folder, and go when it is deleted.
"""

import contextlib
import errno
import json
import os
import socket
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.launcher.monitor.codec import MALFORMED, decode, encode
from gpuplan.launcher.monitor.run_state import VERSION, RunState
from gpuplan.planner.hardware.host import user_cache

KEPT_RUNS = 20  # that have ended
SILENT_SECONDS = 300  # after which a run on another host counts as lost
DETAILS = "watch.json"


def registry_folder() -> Path:
    return user_cache() / "gpuplan" / "runs"


def private_folder() -> Path:
    folder = registry_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    about = folder.lstat()
    if not stat.S_ISDIR(about.st_mode) or about.st_uid != os.getuid():
        raise PermissionError(errno.EACCES, "it is a link, or another user's")
    if about.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


@contextlib.contextmanager
def socket_address(run_id: str) -> Iterator[str]:
    """By way of a descriptor, since an address holds only 107 bytes and a cache can lie deeper than that."""
    folder = os.open(private_folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{run_id}.sock"
    finally:
        os.close(folder)


def save_record(state: RunState) -> None:
    progress = state.progress
    latest = () if progress else state.happenings[-1:]  # says whether it is waiting
    brief = replace(state, plan=None, rates=(), answers=(), failures=(), happenings=latest)
    _write(private_folder() / f"{state.id}.json", brief)


def save_details(state: RunState) -> None:
    _write(Path(state.folder, DETAILS), state)


def forget(run_id: str) -> None:
    for suffix in (".json", ".sock"):
        (private_folder() / f"{run_id}{suffix}").unlink(missing_ok=True)


def prune() -> None:
    for run in [run for run in list_runs() if run.ended][KEPT_RUNS:]:
        forget(run.id)


def list_runs() -> list[RunState]:
    """Those that are running, then the rest; the newest first."""
    try:
        paths = list(private_folder().glob("*.json")) if os.path.lexists(registry_folder()) else []
    except OSError as error:
        raise GpuplanError(
            f"cannot use {registry_folder()}: {error.strerror}. Remove it, or point XDG_CACHE_HOME elsewhere."
        ) from None
    runs = [_judged(run) for path in paths if (run := _read(path)) and run.id == path.stem]
    return sorted(runs, key=lambda run: (run.ended, -run.started_at))


def stored(run: RunState) -> RunState:
    """All that is on disk of a run, or as much as is known already."""
    found = (_read(registry_folder() / f"{run.id}.json"), _read(Path(run.folder, DETAILS)))
    known = [state for state in (run, *found) if state and state.started_at == run.started_at]
    newest = max(known, key=lambda state: (state.ended and not state.lost, state.updated_at))
    fullest = max(known, key=lambda state: (state.plan is not None, state.updated_at, len(state.happenings)))
    figures = {name: getattr(newest, name) for name in ("updated_at", "progress", "report", "failure")}
    return _judged(replace(fullest, **figures))


def named(runs: Sequence[RunState], name: str) -> list[RunState]:
    """By id, pid or output path; failing those, by the output's file name."""
    path = os.path.abspath(name)
    exact = [run for run in runs if name in (run.id, str(run.pid)) or path in (run.output, run.folder)]
    if found := exact or [run for run in runs if run.output and os.path.basename(run.output) == name]:
        return found
    raise BadInput(f"you have no run called `{name}`. `gpuplan watch --list` shows each one's id and output.")


def is_local(run: RunState) -> bool:
    return run.host == socket.gethostname()


def _judged(run: RunState) -> RunState:
    return run if run.ended or _alive(run) else replace(run, lost=True)


def _alive(run: RunState) -> bool:
    if not is_local(run):
        return time.time() < run.updated_at + SILENT_SECONDS
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(run.pid)
        reused = process.create_time() > run.updated_at + 5  # a start time is known only to a second or so
        return process.status() != psutil.STATUS_ZOMBIE and not reused
    return False


def _write(path: Path, state: RunState) -> None:
    descriptor, draft = tempfile.mkstemp(".new", path.stem, path.parent)  # for its owner only
    try:
        with open(descriptor, "w") as file:
            file.write(json.dumps({"version": VERSION, "run": encode(state)}))
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _read(path: Path) -> RunState | None:
    with contextlib.suppress(OSError, *MALFORMED):
        content = json.loads(path.read_text())
        if content["version"] == VERSION:
            run: RunState = decode(RunState, content["run"])
            return run if run.phase and (run.report is None or run.counts) else None  # so that no viewer trips on it
    return None
