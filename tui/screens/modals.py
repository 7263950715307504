"""Screens that open over another: a page to read, and a question."""

from typing import ClassVar, NamedTuple

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.events import Key
from textual.screen import ModalScreen, Screen
from textual.widgets import Footer, Static

from gpuplan.launcher.monitor.run_state import Action
from gpuplan.tui.styles import KEY, STRONG
from gpuplan.tui.widgets.kit.page import Page


class PageScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "back"),
        Binding("q,enter,question_mark", "dismiss", show=False),
    ]

    def __init__(self, title: str, content: RenderableType) -> None:
        super().__init__()
        self._page = Page(title, content)

    def compose(self) -> ComposeResult:
        yield self._page
        yield Footer(compact=True)


class ActionChoice(NamedTuple):
    key: str
    action: Action
    description: str


class ConfirmModal(ModalScreen[Action | None]):
    """Asks a question, and returns the action whose key is pressed, or None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,n", "dismiss")]

    def __init__(self, question: str, *choices: ActionChoice) -> None:
        super().__init__()
        self._question = question
        self._choices = choices

    def compose(self) -> ComposeResult:
        keys = [(choice.key, choice.description) for choice in self._choices] + [("esc", "go back")]
        lines = [Text.assemble((f" {key:<5}", KEY), description) for key, description in keys]
        yield Static(Text("\n").join([Text(self._question, STRONG), Text(), *lines]))

    def on_key(self, event: Key) -> None:
        for choice in self._choices:
            if event.key == choice.key:
                event.stop()
                self.dismiss(choice.action)
