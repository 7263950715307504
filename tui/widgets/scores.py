"""A judging or classifying run's scores, as they come."""

from collections.abc import Hashable, Sequence

from rich.text import Text

from gpuplan.launcher.ipc.report import ScoreSummary
from gpuplan.tui.plain.summary import commonest_text, histogram_text
from gpuplan.tui.styles import ACCENT, FAINT, STRONG
from gpuplan.tui.widgets.kit.lines import line
from gpuplan.tui.widgets.kit.table import EntryTable, TableColumn

MIN_NAME_WIDTH = 18
NamedScore = tuple[str, ScoreSummary]


class ScoreTable(EntryTable[NamedScore]):
    title = "Scores"
    has_header = False

    def show(self, entries: Sequence[NamedScore]) -> None:
        name_width = max([MIN_NAME_WIDTH, *(line(name).cell_len for name, _ in entries)])
        self.table_columns = (
            TableColumn("COLUMN", name_width),
            TableColumn("ROWS", 11),
            TableColumn("SPREAD", stretch=1),
        )
        super().show(entries)

    def entry_key(self, entry: NamedScore) -> Hashable:
        return entry[0]

    def cells(self, entry: NamedScore, widths: dict[str, int]) -> dict[str, Text]:
        name, score = entry
        if score["mean"] is None:
            spread = line(commonest_text(score["histogram"]))
        else:
            mean, deviation = f"{score['mean']:<7.4g}", f"{score['std']:<6.3g}"
            histogram = histogram_text(score["histogram"])
            spread = Text.assemble(
                ("mean ", FAINT), (mean, STRONG), (" sd ", FAINT), deviation, " ", (histogram, ACCENT)
            )
        return {"COLUMN": line(name), "ROWS": Text.assemble(("n ", FAINT), f"{score['count']:,}"), "SPREAD": spread}
