"""The asker's side: choose a card, wait until the runs there have made room, and keep it while it is used."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil

from gpuplan.errors import DoesNotFit, GpuplanError
from gpuplan.launcher.sharing.board import Board, Post
from gpuplan.launcher.sharing.entries import Ask, Offer
from gpuplan.launcher.sharing.ledger import UNUSED_SECONDS, Ledger, read_ledgers
from gpuplan.planner.hardware.detect import snapshot
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.search.explain import holders
from gpuplan.planner.search.options import offered_devices
from gpuplan.units import duration, size

POLL_SECONDS = 0.1
SLOW_SECONDS = 5  # after which the asker is told why it waits, and looks less often
MAX_WAIT_SECONDS = 1800  # time for a large model to load on another card


class RecentUse:
    """The most that was used in the last `UNUSED_SECONDS`. At first that counts as all that was asked for."""

    def __init__(self, size_bytes: int, now: float) -> None:
        self._size_bytes = size_bytes
        self._samples = deque([(now, size_bytes)])

    def kept_bytes(self, used_bytes: int, now: float) -> int:
        self._samples.append((now, min(used_bytes, self._size_bytes)))
        while self._samples[0][0] < now - UNUSED_SECONDS:
            self._samples.popleft()
        return max(used for _, used in self._samples)


class Asker:
    """Owns one ask on the board."""

    def __init__(self, size_bytes: int, devices: str | None, say: Callable[[str], None]) -> None:
        self.size_bytes = size_bytes
        self._setting = devices
        self._say = say
        self._board = Board()
        self._post = Post(self._board)
        self._ask: Ask | None = None
        self._use = RecentUse(size_bytes, time.monotonic())
        self._strangers_bytes = 0  # on the card when it was granted

    def acquire(self) -> Device:
        """Return a device once it has room. Raises `DoesNotFit` if no run can give that much."""
        started = time.monotonic()
        is_slow = False
        while (ledger := self._current() or self._choose()).spare_bytes < 0:
            waited_seconds = time.monotonic() - started
            if waited_seconds > MAX_WAIT_SECONDS:
                raise DoesNotFit(f"{ledger.device.label} had no room after {duration(waited_seconds)}.")
            if waited_seconds > SLOW_SECONDS and not is_slow:
                is_slow = True
                self._say(f"{size(-ledger.spare_bytes)} to go: a run is ending a step, loading or moving.")
            time.sleep(1 if is_slow else POLL_SECONDS)
        self._use = RecentUse(self.size_bytes, time.monotonic())
        self._strangers_bytes = self._held_by_strangers(ledger)
        assert self._ask is not None
        self._ask = replace(self._ask, is_met=True)
        self._post.write(self._ask)
        return ledger.device

    def renew(self, pid: int | None) -> None:
        """Tell the runs how much the command of this pid is using, and give back what has lain unused for long."""
        assert self._ask is not None
        with contextlib.suppress(GpuplanError):  # the driver may answer again
            for ledger in self._ledgers(only=self._ask.device):
                used_bytes = self._used_bytes(ledger, pid)
                kept_bytes = self._use.kept_bytes(used_bytes, time.monotonic())
                self._ask = replace(self._ask, size_bytes=kept_bytes, used_bytes=used_bytes)
        self._post.write(self._ask)

    def post_anew(self) -> None:
        """Put the ask under this process's pid, with no moment at which it is missing."""
        assert self._ask is not None
        earlier, self._post = self._post, Post(self._board)
        self._post.write(self._ask)
        earlier.remove()

    def release(self) -> None:
        self._post.remove()
        self._ask = None

    def _ledgers(self, only: str | None = None) -> list[Ledger]:
        hardware = snapshot(self._setting)
        if hardware.fault:
            raise GpuplanError(hardware.fault)
        devices = [d for d in offered_devices(hardware, self._setting) if only in (None, d.uuid)]
        return read_ledgers(self._board, devices)

    def _current(self) -> Ledger | None:
        """The ledger of the device that has been asked for, while the ask can still be met."""
        if self._ask is None:
            return None
        self._post.write(self._ask)
        for ledger in self._ledgers(only=self._ask.device):
            if all(ask.name != self._post.name for ask in ledger.asks):
                raise GpuplanError(
                    f"the ask cannot be posted in {self._board.folder}. Everyone must be able to write there, "
                    "or GPUPLAN_CLAIMS_DIR must name the folder that the runs use."
                )
            in_turn = ledger.up_to(self._post.name)
            if in_turn.askable_bytes >= 0:
                return in_turn
        self.release()
        return None

    def _choose(self) -> Ledger:
        """Post the ask for the device where it disturbs least."""
        with self._board.locked():
            ledgers = self._ledgers()
            able = [one for one in ledgers if one.askable_bytes >= self.size_bytes and not one.device.closed]
            if not able:
                raise DoesNotFit(self._refusal(ledgers))
            chosen = min(able, key=self._disturbance)
            self._ask = Ask(since=time.time(), device=chosen.device.uuid, size_bytes=self.size_bytes)
            self._post.write(self._ask)
        if chosen.spare_bytes < self.size_bytes:
            self._say(f"Asking gpuplan's runs on {chosen.device.label} for {size(self.size_bytes)}.")
        return self._current() or self._choose()

    def _disturbance(self, ledger: Ledger) -> tuple[bool, int, bool, int]:
        cache_bytes = sum(one.budget_bytes - one.floor_bytes for one in ledger.holdings.values())
        missing_bytes = max(0, self.size_bytes - ledger.spare_bytes)
        is_in_use = ledger.device.computing or ledger.device.is_taken or bool(ledger.asks or ledger.holdings)
        return missing_bytes > cache_bytes, missing_bytes, is_in_use, -ledger.spare_bytes

    def _refusal(self, ledgers: Sequence[Ledger]) -> str:
        owners = {offer.name: offer.label for offer in self._board.read(Offer)}
        lines = [f"no run can make room for {size(self.size_bytes)} on one card."]
        for ledger in ledgers:
            label = ledger.device.label
            lines.append(f"{label}: {size(max(0, ledger.askable_bytes))} could be had")
            lines += holders([ledger.device])
            for name, holding in ledger.holdings.items():
                if holding.least_bytes:
                    lines.append(f"{label}: the run of {owners.get(name, 'someone')} keeps {size(holding.least_bytes)}")
            lines += (f"{label}: {size(ask.entry.size_bytes)} kept for {ask.label}" for ask in ledger.asks)
        return "\n  ".join(lines)

    def _used_bytes(self, ledger: Ledger, pid: int | None) -> int:
        family = _family(pid)
        if ledger.device.kind == "cpu":
            return sum(map(_resident_bytes, family))
        pids = {process.pid for process in family}
        seen_bytes = sum(process.used_bytes or 0 for process in ledger.device.processes if process.pid in pids)
        # With no command, or one in a container, its use shows only as what has come since.
        come_bytes = self._held_by_strangers(ledger) - self._strangers_bytes
        return seen_bytes or max(0, min(come_bytes, self.size_bytes))

    def _held_by_strangers(self, ledger: Ledger) -> int:
        """What is used on the device by neither a run nor another asker."""
        runs_bytes = sum(holding.used_bytes for holding in ledger.holdings.values())
        askers_bytes = sum(ask.entry.used_bytes for ask in ledger.asks if ask.name != self._post.name)
        return ledger.device.total_bytes - ledger.device.free_bytes - runs_bytes - askers_bytes


def _family(pid: int | None) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        if pid:
            process = psutil.Process(pid)
            return [process, *process.children(recursive=True)]
    return []


def _resident_bytes(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0
