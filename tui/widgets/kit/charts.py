"""Bars and charts. Each can be read without its colours."""

from collections.abc import Sequence

from rich.text import Text

from gpuplan.tui.bars import EIGHTHS, Share, stack
from gpuplan.tui.styles import ACCENT, FAINT, OURS

SOLID = "▆"  # not a full block, or bars on neighbouring lines would run together


def bar(shares: Sequence[Share], total: float, width: int, free_mark: str = "·") -> Text:
    text = Text()
    for share, cells in stack(shares, total, width):
        name = share.name[:cells]
        text.append(name, f"{share.style} reverse")
        text.append(share.mark * (cells - len(name)), share.style)
    return text.append(free_mark * (width - len(text)), FAINT)


def gauge(done: float, total: float, width: int, style: str = OURS) -> Text:
    return bar([Share(done, SOLID, style)], total, width)


def chart(values: Sequence[float | None], top: float, width: int, height: int = 1) -> list[Text]:
    """The latest values, from 0 to `top`, with the newest at the right. Zero is a thin line, and None a gap."""
    levels = [_level(value, top, 8 * height) for value in values[max(0, len(values) - width) :]]
    lines = []
    for row in reversed(range(height)):
        cells = "".join(EIGHTHS[max(0, min(8, level - 8 * row))] for level in levels)
        lines.append(Text(cells.rjust(width), ACCENT))
    return lines


def _level(value: float | None, top: float, max_level: int) -> int:
    if value is None:
        return 0
    return max(1, round(max_level * min(1.0, value / (top or 1))))
