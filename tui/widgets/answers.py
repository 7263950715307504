"""The latest answers and failures, the newest first."""

from collections.abc import Hashable
from typing import ClassVar

from rich.text import Text
from textual.binding import BindingType

from gpuplan.launcher.ipc.events import Answered
from gpuplan.tui.screens.modals import PageScreen
from gpuplan.tui.styles import BAD, FAINT, STRONG
from gpuplan.tui.widgets.kit.lines import line, paragraphs
from gpuplan.tui.widgets.kit.table import OPEN, EntryTable, TableColumn

ROW_WIDTH = 10


class AnswerTable(EntryTable[Answered]):
    BINDINGS: ClassVar[list[BindingType]] = [OPEN]
    has_header = False
    table_columns = (TableColumn("ROW", ROW_WIDTH), TableColumn("TEXT", stretch=1))

    def __init__(self, title: str, empty_text: str, id: str) -> None:
        super().__init__(id)
        self.title = title
        self.empty_text = empty_text

    def entry_key(self, entry: Answered) -> Hashable:
        return entry  # not its row, which has an entry for each task

    def cells(self, entry: Answered, widths: dict[str, int]) -> dict[str, Text]:
        if entry.error is not None:
            text = line(entry.error, BAD)
        elif entry.answer and entry.answer.strip():
            text = line(entry.answer)
        else:
            text = Text("(empty)", FAINT)
        label = f"row {entry.row}"
        if len(label) > ROW_WIDTH:
            label = str(entry.row)
        return {"ROW": Text(label, FAINT), "TEXT": text}

    def open(self, entry: Answered) -> None:
        self.app.push_screen(PageScreen(f"Row {entry.row}", _details(entry)))


def _details(entry: Answered) -> Text:
    """A row's answer or error, and then its prompt, which can run to pages."""
    if entry.error is None:
        outcome = [Text("Answer", STRONG), paragraphs(entry.answer or "")]
    else:
        outcome = [Text("Error", STRONG), paragraphs(entry.error)]
    return Text("\n").join([*outcome, Text(), Text("Prompt", STRONG), paragraphs(entry.prompt)])
