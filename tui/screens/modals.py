"""Screens that open over another: a page to read, and a question."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.events import Key
from textual.screen import ModalScreen, Screen

from gpuplan.launcher.monitor.run_state import Action
from gpuplan.tui.widgets.kit.keys import Keys, key_line
from gpuplan.tui.widgets.kit.lines import Line, plain
from gpuplan.tui.widgets.kit.pane import Label
from gpuplan.tui.widgets.kit.scrolling import Page


class Reader(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,enter,question_mark", "dismiss")]

    def __init__(self, title: str, write: Callable[[int], Sequence[Line]]) -> None:
        super().__init__()
        self._page = Page(title, write)

    def compose(self) -> ComposeResult:
        yield self._page
        yield Keys(key_line(("↑↓", "scroll"), ("esc", "back")))


class ConfirmModal(ModalScreen[Action | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,n", "dismiss")]

    def __init__(self, question: str, choices: dict[str, tuple[Action, str]]) -> None:
        """`choices` are by key: what to do, and its description."""
        super().__init__()
        self._question, self._choices = question, choices

    def compose(self) -> ComposeResult:
        keys = [*((key, does) for key, (_, does) in self._choices.items()), ("esc", "go back")]
        yield Label(plain(self._question, "strong"), (), *(key_line((key.ljust(4), does)) for key, does in keys))

    def on_key(self, event: Key) -> None:
        if event.key in self._choices:
            event.stop()
            self.dismiss(self._choices[event.key][0])
