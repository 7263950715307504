"""Stacked bars, for plain text and for the dashboard."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuplan.planner.hardware.types import Device
from gpuplan.units import MIB

EIGHTHS = " ▁▂▃▄▅▆▇█"  # a cell, filled from below
MIN_UNACCOUNTED_BYTES = 256 * MIB  # the driver's own bookkeeping leaves less than this


@dataclass(frozen=True)
class Share:
    amount: float
    mark: str  # the character that it is drawn in
    style: str = ""  # a Rich style, which plain text ignores
    name: str = ""  # the dashboard writes it on the bar, as far as there is room


def stack(shares: Sequence[Share], total: float, width: int) -> list[tuple[Share, int]]:
    """Give each share its number of cells. Running totals are rounded, so that the errors do not add up."""
    stacked = []
    reached = 0.0
    start = 0
    for share in shares:
        reached += max(0.0, share.amount)
        end = min(width, round(width * reached / (total or 1)))
        stacked.append((share, end - start))
        start = end
    return stacked


def shown_unaccounted_bytes(device: Device) -> int:
    """A GPU's memory that no visible process holds, or 0 if it is too little to mention."""
    return device.unaccounted_bytes if device.unaccounted_bytes >= MIN_UNACCOUNTED_BYTES else 0
