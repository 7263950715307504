"""Who holds a device's memory, as shares of its bar."""

import zlib
from collections import Counter

from gpuplan.planner.hardware.types import Device
from gpuplan.tui.widgets.charts import SOLID, Share, stacked
from gpuplan.tui.widgets.kit.lines import Line, inert, joined
from gpuplan.tui.widgets.kit.pane import NEIGHBOUR_ROLES
from gpuplan.units import MIB, size

LEGEND: Line = (
    *((SOLID, "ours"), (" yours  ", "faint")),
    *(("▒", NEIGHBOUR_ROLES[0]), (" others, by name  ", "faint")),
    ("? unaccounted  · free", "faint"),
)
NOTABLE_BYTES = 256 * MIB  # the driver's own bookkeeping leaves less than this unaccounted


def role_of(user: str) -> str:
    return NEIGHBOUR_ROLES[zlib.crc32(user.encode(errors="replace")) % len(NEIGHBOUR_ROLES)]


def shares(device: Device) -> list[Share]:
    if device.kind == "cpu":
        return [Share(device.total_bytes - device.free_bytes, "▒", "trace")]
    others: Counter[str] = Counter()
    for process in device.processes:
        if not process.ours:
            others[process.user or f"pid {process.pid}"] += process.used_bytes or 0
    return [
        Share(sum(process.used_bytes or 0 for process in device.processes if process.ours), SOLID, "ours"),
        *(Share(held, "▒", role_of(user), _one_cell_each(user)) for user, held in sorted(others.items())),
        Share(device.unaccounted_bytes if device.unaccounted_bytes >= NOTABLE_BYTES else 0, "?", "faint"),
    ]


def memory_bar(device: Device, width: int) -> Line:
    return stacked(shares(device), device.total_bytes - device.reserved_bytes, width)


def holders(device: Device) -> Line:
    names = {SOLID: "yours", "▒": "in use", "?": "unaccounted"}
    return joined(
        ((share.name or names[share.mark], share.role), (f" {size(share.amount)}", "faint"))
        for share in shares(device)
        if share.amount
    )


def _one_cell_each(name: str) -> str:
    return "".join(letter if letter < "\u0300" else "?" for letter in inert(name))
