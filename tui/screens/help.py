"""The help page."""

from rich.console import Group, RenderableType
from rich.text import Text

from gpuplan.tui.styles import KEY, STRONG
from gpuplan.tui.widgets.kit.page import titled_rows

HELP = {
    "A run": (
        ("p", "Pause, or continue. Rows under way finish, and the model stays loaded."),
        ("enter", "Open a row's full prompt and answer."),
        ("t", "Browse the whole table, as `gpuplan show` does."),
        ("v", "View the whole plan and its reasons."),
        ("m", "Show the machine: all cards, processes and runs."),
        ("d", "Detach: the run goes on, and `gpuplan watch` comes back to it."),
        ("s", "Stop, and keep the rows done. The same command resumes."),
        ("ctrl+c", "Under `gpuplan run`, stop and keep without asking. Elsewhere, quit."),
    ),
    "The table": (
        ("left right", "Choose a column."),
        ("o s", "Order the rows by it, or reverse that; show the spread of its values."),
        ("/", "Search every column. Enter starts it; esc shows all rows again."),
        ("f c", "List only the rows that have failed, or that were cut."),
        ("r", "Search and order again, with the rows that were answered since."),
        ("enter", "Open a row in full."),
    ),
    "The machine": (
        ("left right", "Choose the card whose history is shown."),
        ("o r", "Order the processes by the next column; reverse the order."),
        ("/", "Filter the processes by user, pid or command. Enter keeps it; esc clears it."),
        ("enter", "Open a run, or a process's whole command."),
        ("f", "See how a model would fit right now."),
    ),
    "Everywhere": (
        ("tab", "Go to the next pane. It gets a double rule; shift+tab goes back."),
        ("up down", "Move. So do k, j, page up, page down, home and end."),
        ("esc", "Go back."),
        ("q", "Quit. Under `gpuplan run`, it asks whether to detach or stop."),
    ),
}
KEY_WIDTH = 12


def help_view() -> Group:
    parts: list[RenderableType] = []
    for title, keys in HELP.items():
        rows = titled_rows(KEY_WIDTH)
        for key, description in keys:
            rows.add_row(Text(f"  {key}", KEY), Text(description))
        parts += [Text(title, STRONG), rows]
    return Group(*parts)
