"""A run's tokens a second over its last minutes."""

from collections.abc import Sequence

from gpuplan.tui.widgets.charts import chart
from gpuplan.tui.widgets.kit.lines import Line, plain
from gpuplan.tui.widgets.kit.pane import Pane


class Speed(Pane):
    rates: Sequence[float] = ()

    def show(self, rates: Sequence[float]) -> None:
        self.rates = rates
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        top = max(self.rates[2 - width :], default=0)
        heading = self.heading("Tokens a second", width, plain(f"0 to {top:,.0f}", "faint") if top else ())
        return [heading, *(((" ", ""), *line) for line in chart(self.rates, top, width - 2, height - 1))]
