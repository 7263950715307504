"""A run's tokens a second over its last minutes."""

from collections.abc import Sequence

from rich.text import Text

from gpuplan.tui.styles import FAINT
from gpuplan.tui.widgets.kit.charts import chart
from gpuplan.tui.widgets.kit.pane import Pane, heading


class ThroughputChart(Pane):
    rates: Sequence[float] = ()

    def show(self, rates: Sequence[float]) -> None:
        self.rates = rates
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Text]:
        chart_width = width - 2
        top = max(self.rates[-chart_width:], default=0)
        scale = Text(f"0 to {top:,.0f}", FAINT) if top else None
        rows = [Text.assemble(" ", row) for row in chart(self.rates, top, chart_width, height - 1)]
        return [heading("Tokens a second", width, scale), *rows]
