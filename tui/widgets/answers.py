"""The latest answers and failures, the newest first."""

from functools import partial

from gpuplan.launcher.ipc.events import Answered
from gpuplan.tui.screens.modals import Reader
from gpuplan.tui.widgets.kit.lines import Line, plain, wrapped
from gpuplan.tui.widgets.kit.table import Column, Table


class Rows(Table[Answered]):
    has_header = False
    columns = (Column("ROW", 10), Column("TEXT", stretch=1))

    def __init__(self, title: str, if_empty: str, id: str) -> None:
        super().__init__(id)
        self.title, self.if_empty = title, if_empty

    def cells(self, entry: Answered, widths: dict[str, int]) -> dict[str, Line]:
        if entry.error is not None:
            text = plain(entry.error, "bad")
        else:
            text = plain(entry.answer) if entry.answer and entry.answer.strip() else plain("(empty)", "faint")
        return {"ROW": plain(f"{'row ' * (entry.row < 10**6)}{entry.row}", "faint"), "TEXT": text}

    def open(self, entry: Answered) -> None:
        self.app.push_screen(Reader(f"Row {entry.row}", partial(_whole, entry)))


def _whole(row: Answered, width: int) -> list[Line]:
    """The answer comes first, since a prompt can run to pages."""
    title, text = ("Answer", row.answer or "") if row.error is None else ("Error", row.error)
    prompt = [plain("Prompt, as the model read it", "heading"), *wrapped(row.prompt, width)]
    return [plain(title, "heading"), *wrapped(text, width), (), *prompt]
