"""The line of keys at the foot of a screen, and the help page."""

from gpuplan.tui.widgets.kit.lines import Line, fitted, joined, plain, wrapped
from gpuplan.tui.widgets.kit.pane import Label

HELP = {
    "A run": (
        ("p", "Pause, or continue. Rows under way finish, and the model stays loaded."),
        ("enter", "Open a row's full prompt and answer."),
        ("v", "View the whole plan and its reasons."),
        ("m", "Show the machine: all cards, processes and runs."),
        ("d", "Detach: the run goes on, and `gpuplan watch` comes back to it."),
        ("s", "Stop, and keep the rows done. The same command resumes."),
        ("ctrl+c", "Under `gpuplan run`, stop and keep without asking. Elsewhere, quit."),
    ),
    "The machine": (
        ("left right", "Choose the card whose history is shown."),
        ("o r", "Order the processes by the next column; reverse the order."),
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
KEY_WIDTH = 13


class Keys(Label):
    def offer(self, *keys: tuple[str, str]) -> None:
        self.show(key_line(*keys))


def key_line(*keys: tuple[str, str]) -> Line:
    return ((" ", ""), *joined(((key, "key"), (f" {does}", "")) for key, does in keys))


def help_lines(width: int) -> list[Line]:
    lines: list[Line] = []
    for title, keys in HELP.items():
        lines.append(plain(title, "heading"))
        for key, does in keys:
            for at, line in enumerate(wrapped(does, width - KEY_WIDTH)):
                lines.append((*fitted((("" if at else f"  {key}", "key"),), KEY_WIDTH), *line))
    return lines
