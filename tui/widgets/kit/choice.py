"""One of a few words, all of them in view."""

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.message import Message

from gpuplan.tui.widgets.kit.lines import Line
from gpuplan.tui.widgets.kit.pane import Pane


class Choice(Pane, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("left", "step(-1)"), Binding("right,space", "step(1)")]

    class Changed(Message):
        pass

    def __init__(self, words: Sequence[str], value: str) -> None:
        super().__init__()
        self.words, self.value = words, value

    def action_step(self, step: int) -> None:
        self.value = self.words[(self.words.index(self.value) + step) % len(self.words)]
        self.redraw()
        self.post_message(self.Changed())

    def draw(self, width: int, height: int) -> Sequence[Line]:
        role = "key label" if self.has_focus else "strong"
        return [tuple((f"[{word}]", role) if word == self.value else (f" {word} ", "faint") for word in self.words)]
