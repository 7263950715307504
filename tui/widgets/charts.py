"""Bars and charts. Each can be read without its colours."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuplan.tui.widgets.kit.lines import Line

SOLID = "▆"  # not a full block, or bars on neighbouring lines would run together
_EIGHTHS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Share:
    amount: float
    mark: str
    role: str
    name: str = ""  # written on it, as far as there is room


def stacked(shares: Sequence[Share], total: float, width: int) -> Line:
    """What is left of the total is dotted."""
    spans, reached, drawn = [], 0.0, 0
    for share in shares:
        reached += max(0.0, share.amount)
        cells = min(width, round(width * reached / (total or 1))) - drawn
        name = share.name[:cells]
        spans += [(name, f"{share.role} label"), (share.mark * (cells - len(name)), share.role)]
        drawn += cells
    return (*(span for span in spans if span[0]), ("·" * (width - drawn), "faint"))


def gauge(done: float, total: float, width: int, role: str = "ours") -> Line:
    return stacked([Share(done, SOLID, role)], total, width)


def chart(values: Sequence[float | None], top: float, width: int, height: int = 1, role: str = "trace") -> list[Line]:
    """The newest value is at the right. A zero is a thin line, and an unknown value a gap."""
    levels = [
        0 if value is None else max(1, round(8 * height * min(1.0, value / (top or 1))))
        for value in values[max(0, len(values) - width) :]
    ]
    return [
        (("".join(_EIGHTHS[max(0, min(8, level - 8 * row))] for level in levels).rjust(width), role),)
        for row in reversed(range(height))
    ]
