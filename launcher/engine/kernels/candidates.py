"""The ways in which each tunable kernel can be launched, for a race to choose among. The first is the choice by counts.

Every first candidate builds with no spills, and within 99 KiB of shared memory, for sm80 to sm120.
"""

from typing import NamedTuple

from gpuplan.launcher.engine.kernels.packed import Tile
from gpuplan.launcher.engine.kernels.scan import Chunk

PREFILL_TOKENS = 2048  # stands for every larger step


class Schedule(NamedTuple):
    """How a packed linear layer's product is divided among programs."""

    tile: Tile
    waves: float  # its columns are split until each multiprocessor has about this many programs


def _schedules(*tiles: tuple[Tile, tuple[float, ...]]) -> tuple[Schedule, ...]:
    return tuple(Schedule(tile, waves) for tile, all_waves in tiles for waves in all_waves)


# By the most tokens that they are for.
PRODUCTS = {
    16: _schedules((Tile(16, 64, 128), (6, 3, 10))),
    32: _schedules((Tile(32, 64, 128), (4, 2, 8))),
    64: _schedules((Tile(64, 64, 128), (3, 2, 4))),
    128: _schedules((Tile(128, 128, 64, warps=8), (2, 1))),
    256: _schedules((Tile(128, 128, 64, warps=8), (2, 1)), (Tile(256, 128, 64, warps=8), (1,))),
    PREFILL_TOKENS: _schedules((Tile(128, 128, 64, warps=8), (0,)), (Tile(256, 128, 64, warps=8, stages=4), (0,))),
}
FP8_PRODUCTS = {
    16: _schedules((Tile(16, 64, 128, stages=4), (4, 2, 8))),
    64: _schedules((Tile(64, 64, 128, stages=4), (3, 2, 4))),
    256: _schedules((Tile(64, 128, 128, warps=8), (2, 1)), (Tile(128, 128, 128, warps=8), (1,))),
    PREFILL_TOKENS: _schedules((Tile(64, 128, 128, warps=8), (0,)), (Tile(128, 128, 128, warps=8), (0,))),
}
# By the most pairs that the mean expert gets.
EXPERTS = {
    16: (Tile(16, 64, 128), Tile(16, 64, 64)),
    64: (Tile(64, 64, 64), Tile(64, 128, 64, warps=8)),
    256: (Tile(128, 128, 64, warps=8), Tile(64, 128, 64, warps=8)),
}
CHUNKS = (Chunk(16, 16), Chunk(16, 32), Chunk(16, 64), Chunk(16, 128, warps=8))
