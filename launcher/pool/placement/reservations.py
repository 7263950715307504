"""Memory that runs on this machine have planned for but not yet taken, so that two never count it twice."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from gpuplan.launcher.sharing.board import Board, Post
from gpuplan.launcher.sharing.entries import Claims
from gpuplan.planner.hardware.host import RUNTIME_BYTES
from gpuplan.planner.hardware.types import Device, Hardware

HOST = "host"
PINNED = "pinned"  # of the host's memory. It is claimed for as long as it is held, since no system figure gives it


def reservation_key(device: Device) -> str:
    return device.uuid if device.kind == "cuda" else HOST


class Reservations:
    """This run's own claims on the board, and its view of the others'."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._post = Post(board)
        self._weights_post = Post(board)

    def set(self, bytes_by_key: Mapping[str, int]) -> None:
        """Replace this run's reservations."""
        self._post.write(Claims({key: max(0, n_bytes) for key, n_bytes in bytes_by_key.items()}))

    def set_host_weights(self, pinned_bytes: int, unloaded_bytes: int) -> None:
        """Say how much of the host's memory this run pins, and how much it has yet to fill."""
        if pinned_bytes or unloaded_bytes:
            self._weights_post.write(Claims({PINNED: pinned_bytes, HOST: unloaded_bytes}))
        else:
            self._weights_post.remove()

    def release(self) -> None:
        self._post.remove()
        self._weights_post.remove()

    def subtracted_from(self, hardware: Hardware) -> Hardware:
        """The machine, less what other runs have reserved."""
        claimed: Counter[str] = Counter()
        for claims in self._board.read(Claims):
            if claims.name not in (self._post.name, self._weights_post.name):
                claimed.update(claims.entry.bytes_by_key)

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

        host = hardware.host and replace(
            hardware.host,
            free_bytes=max(0, hardware.host.free_bytes - claimed[HOST]),
            pinnable_bytes=max(0, hardware.host.pinnable_bytes - claimed[PINNED]),
        )
        return replace(hardware, devices=tuple(map(left, hardware.devices)), host=host)
