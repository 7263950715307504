"""The runs that wait for memory, across users, in the order in which they came."""

import time
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.launcher.sharing.board import Board, Post, Posted
from gpuplan.launcher.sharing.entries import Offer, Waiter
from gpuplan.launcher.sharing.ledger import SILENT_SECONDS
from gpuplan.planner.hardware.host import read_host
from gpuplan.planner.hardware.nvml import read_gpus
from gpuplan.planner.hardware.types import Device, Hardware

START_SECONDS = 10  # a run that could have started for so long, and has not, is passed over


def read_waiters(board: Board) -> list[Posted[Waiter]]:
    """The first to have come first. One that has gone silent, as when it is suspended, is left out."""
    waiters = (waiter for waiter in board.read(Waiter) if waiter.age_seconds < SILENT_SECONDS)
    return sorted(waiters, key=lambda waiter: (waiter.entry.since, waiter.name))


class Queue:
    """One run's place in the queue, and its view of those who are ahead. Until it joins, all are."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self.ahead: list[Posted[Waiter]] = []  # as of the last `behind_others`
        self._post = Post(board)
        self._since: float | None = None
        self._could_start_at: dict[str, float] = {}  # by the entry's name

    def join(self, devices: Sequence[str], needs_bytes: Sequence[int], idle_only: bool) -> None:
        """Take a place, or show that it is still wanted."""
        self._since = self._since or time.time()
        self._post.write(
            Waiter(since=self._since, devices=tuple(devices), needs_bytes=tuple(needs_bytes), idle_only=idle_only)
        )

    def leave(self) -> None:
        self._post.remove()
        self._since = None

    def behind_others(self, hardware: Hardware) -> Hardware:
        """The machine, with no more free on a device than would let each run that is ahead start beside this one."""
        waiters = [w for w in read_waiters(self.board) if self._since is None or w.entry.since < self._since]
        devices = {device.uuid: device for device in hardware.devices}
        if any(uuid not in devices for waiter in waiters for uuid in waiter.entry.devices):
            devices = {card.uuid: card for card in read_gpus(read_host(), hidden_too=True).devices} | devices
        offers = self.board.read(Offer) if waiters else []
        self.ahead = []
        for waiter in waiters:
            usable = [devices[uuid] for uuid in set(waiter.entry.devices) if uuid in devices]
            if self._keeps_its_place(waiter, usable):
                self.ahead.append(waiter)
                devices |= {device.uuid: _leaving_room(device, waiter.entry, offers) for device in usable}
        return replace(hardware, devices=tuple(devices[device.uuid] for device in hardware.devices))

    def _keeps_its_place(self, waiter: Posted[Waiter], devices: Sequence[Device]) -> bool:
        if not _could_start(waiter.entry, [device.emptied() for device in devices]):
            return False
        if not _could_start(waiter.entry, devices):
            self._could_start_at.pop(waiter.name, None)
            return True
        return time.monotonic() < self._could_start_at.setdefault(waiter.name, time.monotonic()) + START_SECONDS


def _could_start(waiter: Waiter, devices: Sequence[Device]) -> bool:
    usable = (d for d in devices if not d.closed and not (waiter.idle_only and d.is_others))
    free = sorted((device.free_bytes for device in usable), reverse=True)
    needs = sorted(waiter.needs_bytes, reverse=True)
    return len(free) >= len(needs) and all(need <= room for need, room in zip(needs, free, strict=False))


def _leaving_room(device: Device, waiter: Waiter, offers: Sequence[Posted[Offer]]) -> Device:
    """The device, with only what the waiter and the runs that have gone ahead of it would leave of it."""
    whole_bytes = device.emptied().free_bytes
    need_bytes = max((need for need in waiter.needs_bytes if need <= whole_bytes), default=0)
    if not need_bytes:
        return device
    later = (offer.entry.holdings.get(device.uuid) for offer in offers if offer.entry.since > waiter.since)
    room_bytes = whole_bytes - need_bytes - device.claimed_bytes - sum(one.budget_bytes for one in later if one)
    return device.keeping(device.free_bytes - (0 if waiter.idle_only else room_bytes))
