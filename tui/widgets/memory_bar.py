"""Who holds a device's memory, as shares of its bar."""

import zlib
from collections import Counter

from rich.text import Text

from gpuplan.planner.hardware.types import Device
from gpuplan.tui.bars import Share, shown_unaccounted_bytes
from gpuplan.tui.styles import ACCENT, FAINT, NEIGHBOURS, OURS
from gpuplan.tui.widgets.kit.charts import SOLID, bar
from gpuplan.tui.widgets.kit.lines import joined, sanitized
from gpuplan.units import size

SHADED = "▒"
LEGEND = Text.assemble(
    (SOLID, OURS), (" yours  ", FAINT), (SHADED, NEIGHBOURS[0]), (" others, by name  ? unaccounted  · free", FAINT)
)
_MARK_NAMES = {SOLID: "yours", SHADED: "in use", "?": "unaccounted"}


def user_style(user: str) -> str:
    """A colour that is the same for a user on every card, and in every session."""
    return NEIGHBOURS[zlib.crc32(user.encode(errors="replace")) % len(NEIGHBOURS)]


def memory_bar(device: Device, width: int) -> Text:
    return bar(_shares(device), device.total_bytes - device.reserved_bytes, width)


def holders(device: Device) -> Text:
    """The bar in words: each holder, with its amount."""
    return joined(
        Text.assemble((share.name or _MARK_NAMES[share.mark], share.style), (f" {size(share.amount)}", FAINT))
        for share in _shares(device)
        if share.amount
    )


def _shares(device: Device) -> list[Share]:
    if device.kind == "cpu":
        return [Share(device.total_bytes - device.free_bytes, SHADED, ACCENT)]
    our_bytes = 0
    bytes_by_user: Counter[str] = Counter()
    for process in device.processes:
        if process.ours:
            our_bytes += process.used_bytes or 0
        else:
            bytes_by_user[process.user or f"pid {process.pid}"] += process.used_bytes or 0
    return [
        Share(our_bytes, SOLID, OURS),
        *(Share(held, SHADED, user_style(user), _single_width(user)) for user, held in sorted(bytes_by_user.items())),
        Share(shown_unaccounted_bytes(device), "?", FAINT),
    ]


def _single_width(name: str) -> str:
    """Replace with `?` the letters that may not take exactly one cell. Combining marks start at U+0300."""
    return "".join(letter if letter < "\u0300" else "?" for letter in sanitized(name))
