"""How a model would fit on the machine as it is now."""

from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal
from textual.message import Message
from textual.widgets import Footer, Input, Label, RadioButton, RadioSet

from gpuplan.launcher.monitor.gpu_monitor import Machine
from gpuplan.launcher.monitor.plan_preview import PRECISIONS, PlanPreview, PreviewQuery, PreviewResult
from gpuplan.tui.screens.base import COMMON_BINDINGS, LiveScreen
from gpuplan.tui.styles import BAD, FAINT, GOOD, WARNING
from gpuplan.tui.widgets.gpus import DeviceOverview
from gpuplan.tui.widgets.kit.lines import badge, paragraphs
from gpuplan.tui.widgets.kit.page import Page
from gpuplan.tui.widgets.plan_view import plan_view


class PrecisionChoice(RadioSet):
    """The precisions. An arrow presses the next button at once, where a `RadioSet` would wait for Enter."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right", "step(1)", "precision", key_display="←→"),
        Binding("space,down", "step(1)", show=False),
        Binding("left,up", "step(-1)", show=False),
        Binding("enter", "screen.submit", "plan", key_display="enter"),
    ]

    def __init__(self, value: str) -> None:
        super().__init__(*(RadioButton(name, value=name == value, compact=True) for name in PRECISIONS), compact=True)

    @property
    def value(self) -> str:
        return list(PRECISIONS)[self.pressed_index]

    def action_step(self, step: int) -> None:
        buttons = self.query(RadioButton)
        buttons[(self.pressed_index + step) % len(buttons)].value = True


class Field(Input):
    """A field that takes its own Enter. The screen's would be handled ahead of the text that arrived with it."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "screen.submit", "plan", key_display="enter")]


class FitScreen(LiveScreen):
    AUTO_FOCUS = "#model"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "submit", "plan", key_display="enter"),
        Binding("tab", "app.focus_next", "next field"),
        *COMMON_BINDINGS,
    ]

    class PreviewReady(Message):
        """Posted from the preview's thread."""

    def __init__(self, machine: Machine, preview: PlanPreview) -> None:
        super().__init__()
        self.machine = machine
        self.preview = preview
        self._initial = preview.result.query if preview.result else PreviewQuery("")
        self._model = self._initial.model  # as it was when Enter was pressed: half a name is not looked up
        self._shown_model = ""
        self._shown_result: PreviewResult | None = None

    def compose(self) -> ComposeResult:
        initial = self._initial
        with Horizontal(classes="fields"):
            yield Label("Model")
            yield _field("model", initial.model, "a Hub id, a folder or a job file, then Enter")
        with Horizontal(classes="fields"):
            yield Label("Precision")
            yield PrecisionChoice(initial.precision)
        with Horizontal(classes="fields"):
            yield Label("Tokens in")
            yield _field("input_tokens", initial.input_tokens)
            yield Label("Tokens out")
            yield _field("new_tokens", initial.new_tokens)
            yield Label("Cards", id="cards")
            yield _field("devices", initial.devices, "all; or 3,5-7")
        with Container(id="body"):
            yield DeviceOverview(max_screen_share=0.35)
            yield Page("How it would fit now", _content("", None))
        yield Footer(compact=True)

    def action_submit(self) -> None:
        self._model = self._typed("model").strip()
        self.preview.invalidate()
        self.redraw()

    @on(Input.Changed)
    @on(RadioSet.Changed)
    @on(PreviewReady)
    def redraw(self) -> None:
        view = self.machine.view
        if view.hardware:
            self.query_one(DeviceOverview).show(view.hardware.devices if self.has_class("tall") else (), view.history)
            if self._model:
                self.preview.submit(self._query(), view.hardware, lambda: self.post_message(self.PreviewReady()))
        result = self.preview.result
        if self._model != self._shown_model or result is not self._shown_result:
            self._shown_model = self._model
            self._shown_result = result
            self.query_one(Page).show(_content(self._model, result))

    def _query(self) -> PreviewQuery:
        return PreviewQuery(
            model=self._model,
            precision=self.query_one(PrecisionChoice).value,
            input_tokens=self._typed("input_tokens"),
            new_tokens=self._typed("new_tokens"),
            devices=self._typed("devices"),
        )

    def _typed(self, name: str) -> str:
        return self.query_one(f"#{name}", Input).value


def _field(name: str, value: str, placeholder: str = "") -> Input:
    field = Field(value, placeholder, id=name, compact=True)
    field.cursor_blink = False
    return field


def _content(model: str, result: PreviewResult | None) -> RenderableType:
    if not model:
        return Text("Type a model's name. Only its config and headers are fetched, never weights.", FAINT)
    if result is None or result.query.model != model:
        return paragraphs(f"Reading {model}…", FAINT)
    plan = result.plan
    if plan is None:
        return paragraphs(f"! {result.remark}", BAD)
    remarks = [paragraphs(f"! {result.remark}", WARNING)] if result.remark else []
    if not plan.fits:
        return Group(badge("DOES NOT FIT", BAD), *remarks, paragraphs(plan.refusal or ""))
    if plan.host_bytes:
        return Group(badge("WITH OFFLOAD", WARNING), *remarks, plan_view(plan))
    return Group(badge("FITS", GOOD), *remarks, plan_view(plan))
