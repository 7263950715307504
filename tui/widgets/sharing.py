"""What could be had by asking, who has asked, and who waits."""

from collections.abc import Sequence

from rich.text import Text

from gpuplan.launcher.monitor.gpu_monitor import MachineView
from gpuplan.tui.sharing_content import sharing_lines
from gpuplan.tui.styles import FAINT, STRONG
from gpuplan.tui.widgets.kit.lines import line, wrapped
from gpuplan.tui.widgets.kit.pane import Pane, heading

TITLE_WIDTH = len("By asking ")
MAX_SCREEN_SHARE = 0.2


class SharingPane(Pane):
    """It is hidden while there is nothing to show."""

    _rows: Sequence[tuple[str, str]] = ()

    def show(self, view: MachineView) -> None:
        self._rows = list(sharing_lines(view.hardware, view.sharing)) if view.hardware else []
        self.display = bool(self._rows)
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Text]:
        lines = []
        for title, text in self._rows:
            for number, part in enumerate(wrapped(text, width - TITLE_WIDTH - 2)):
                lines.append(Text.assemble(" ", (("" if number else title).ljust(TITLE_WIDTH), STRONG), part))
        max_lines = int(self.app.size.height * MAX_SCREEN_SHARE)
        aside = line("`gpuplan inspect` has the rest", FAINT) if len(lines) > max_lines else None
        return [heading("Sharing", width, aside), *lines[:max_lines]]
