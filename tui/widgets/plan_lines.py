"""The text that `gpuplan plan` prints, wrapped to a pane and with its bars in colour."""

import re

from gpuplan.planner.plan import Plan
from gpuplan.tui.plain.render import plan_text
from gpuplan.tui.widgets.kit.lines import Line, wrapped
from gpuplan.tui.widgets.kit.pane import NEIGHBOUR_ROLES

MARGIN, HANG = 8, 10  # where that text's entries start, and their further lines
NARROW = 90
_BAR = re.compile(r"(.{7} \[)([xWKam.]+)(\].*)")
_ROLES = {"x": NEIGHBOUR_ROLES[0], "W": "ours", "K": "trace", "a": "warning", "m": "", ".": "faint"}


def plan_lines(plan: Plan, width: int) -> list[Line]:
    lines: list[Line] = []
    role = ""
    for entry in re.sub(rf"\n {{{HANG}}}", " ", plan_text(plan)).split("\n"):
        if entry[:MARGIN].strip():
            role = "warning" if entry.startswith("Warning") else ""
        for ((text, _),) in wrapped(_narrowed(entry) if width < NARROW else entry, width, hang=HANG):
            if bar := _BAR.fullmatch(text):
                marks = ((run[0], _ROLES[run[1]]) for run in re.finditer(r"(.)\1*", bar[2]))
                lines.append(((bar[1], "strong"), *marks, (bar[3], "")))
            elif text[:1].isalpha():
                lines.append(((text[:MARGIN], "heading"), (text[MARGIN:], role)))
            else:
                lines.append(((text, role),))
    return lines


def _narrowed(entry: str) -> str:
    """Two thirds of a bar, and the legend without its indent, so that each stays on one line."""
    if bar := _BAR.fullmatch(entry):
        return bar[1] + "".join(mark for at, mark in enumerate(bar[2]) if at % 3 != 1) + bar[3]
    return entry[1:] if re.match(r"  \S", entry) else entry
