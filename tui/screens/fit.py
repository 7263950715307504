"""How a model would fit on the machine as it is now."""

from functools import partial

from textual import on
from textual.app import ComposeResult
from textual.containers import Container, Horizontal
from textual.message import Message
from textual.widgets import Input

from gpuplan.launcher.monitor.gpu_monitor import Machine
from gpuplan.launcher.monitor.plan_preview import PRECISIONS, PlanPreview, PreviewQuery, PreviewResult
from gpuplan.tui.screens.base import LiveScreen
from gpuplan.tui.widgets.gpus import Cards
from gpuplan.tui.widgets.kit.choice import Choice
from gpuplan.tui.widgets.kit.keys import Keys, key_line
from gpuplan.tui.widgets.kit.lines import Line, plain, wrapped
from gpuplan.tui.widgets.kit.pane import Label
from gpuplan.tui.widgets.kit.scrolling import Page
from gpuplan.tui.widgets.plan_lines import plan_lines


class FitScreen(LiveScreen):
    AUTO_FOCUS = "#model"

    class Answered(Message):
        pass

    def __init__(self, machine: Machine, what_if: PlanPreview) -> None:
        super().__init__()
        self.machine, self.what_if = machine, what_if
        self._first = what_if.result.query if what_if.result else PreviewQuery("")
        self._model = self._first.model  # as it was when Enter was pressed: half a name is not looked up
        self._shown: tuple[str, PreviewResult | None] = "", None

    def compose(self) -> ComposeResult:
        first = self._first
        with Horizontal():
            yield Label(plain("Model", "heading"))
            yield _field("model", first.model, "a Hub id, a folder or a job file, then Enter")
        with Horizontal():
            yield Label(plain("Precision", "heading"))
            yield Choice(list(PRECISIONS), first.precision)
        with Horizontal():
            yield Label(plain("Tokens in", "heading"))
            yield _field("input_tokens", first.input_tokens)
            yield Label(plain("Tokens out", "heading"))
            yield _field("new_tokens", first.new_tokens)
            yield Label(plain("Cards", "heading"), id="cards")
            yield _field("devices", first.devices, "all; or 3,5-7")
        with Container(id="body"):
            yield Cards(screen_share=0.35)
            yield Page("How it would fit now", partial(_lines, "", None))
        yield Keys(key_line(("enter", "plan"), ("tab", "next field"), ("←→", "precision"), ("esc", "back")))

    @on(Input.Submitted)
    def _submitted(self) -> None:
        self._model = self._typed("model").strip()
        self.what_if.invalidate()
        self.redraw()

    @on(Input.Changed)
    @on(Choice.Changed)
    @on(Answered)
    def redraw(self) -> None:
        view = self.machine.view
        if view.hardware:
            self.query_one(Cards).show(view.hardware.devices if self.has_class("tall") else (), view.history)
            if self._model:
                typed = map(self._typed, ("input_tokens", "new_tokens", "devices"))
                supposition = PreviewQuery(self._model, self.query_one(Choice).value, *typed)
                self.what_if.submit(supposition, view.hardware, lambda: self.post_message(self.Answered()))
        verdict = self.what_if.result
        if self._model != self._shown[0] or verdict is not self._shown[1]:
            self._shown = self._model, verdict
            self.query_one(Page).show(partial(_lines, *self._shown))

    def _typed(self, name: str) -> str:
        return self.query_one(f"#{name}", Input).value


def _field(name: str, value: str, placeholder: str = "") -> Input:
    field = Input(value, placeholder, id=name, compact=True)
    field.cursor_blink = False
    return field


def _lines(model: str, verdict: PreviewResult | None, width: int) -> list[Line]:
    if not model:
        return wrapped("Type a model's name. Only its config and headers are fetched, never weights.", width, "faint")
    if verdict is None or verdict.query.model != model:
        return wrapped(f"Reading {model}…", width, "faint")
    lines = wrapped(f"! {verdict.remark}", width, "warning" if verdict.plan else "bad") if verdict.remark else []
    if (plan := verdict.plan) is None:
        return lines
    if plan.fits:
        offloads = any(placement.offloaded for placement in plan.placements)
        badge = (" ONLY WITH OFFLOAD ", "warning label strong") if offloads else (" FITS ", "good label strong")
        return [(badge,), *lines, *plan_lines(plan, width)]
    return [((" DOES NOT FIT ", "bad label strong"),), *lines, *wrapped(plan.refusal or "", width, hang=4)]
