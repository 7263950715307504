"""How a model would fit right now, for someone who is typing."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuplan.errors import BadInput, GpuplanError, first_line
from gpuplan.launcher.monitor.shape_subprocess import shape_of
from gpuplan.planner.hardware.detect import names_cpu, snapshot
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Plan, Workload
from gpuplan.planner.planner import make_plan
from gpuplan.units import MIB

PRECISIONS: dict[str, dict[str, Any]] = {
    "auto": {},
    **{dtype: {"dtype": dtype, "quantize": "never"} for dtype in ("bfloat16", "float16", "float32")},
    **{method: {"quantize": method} for method in ("int8", "nf4")},
}
MAX_TOKENS = 10_000_000
NOTABLE_BYTES = 256 * MIB  # free memory that moves by less is not worth a new plan


@dataclass(frozen=True)
class PreviewQuery:
    """Each as it was typed."""

    model: str
    precision: str = "auto"
    input_tokens: str = "512"
    new_tokens: str = "256"
    devices: str = ""


@dataclass(frozen=True)
class PreviewResult:
    supposition: PreviewQuery
    plan: Plan | None = None
    remark: str | None = None  # with no plan, why there is none


class PlanPreview:
    """Plans off the caller's thread. Of the questions that come meanwhile, only the last is answered."""

    def __init__(self, read_shape: Callable[[str], ModelShape] = shape_of) -> None:
        self.verdict: PreviewResult | None = None
        self._read_shape = read_shape
        self._asked: object = None
        self._next: tuple[PreviewQuery, Hardware, Callable[[], object]] | None = None
        self._lock = threading.Lock()
        self._working = False

    def ask(self, supposition: PreviewQuery, hardware: Hardware, answered: Callable[[], object]) -> None:
        asked = supposition, [(d.uuid, d.free_bytes // NOTABLE_BYTES, d.closed) for d in hardware.devices]
        with self._lock:
            if asked != self._asked:
                self._asked, self._next = asked, (supposition, hardware, answered)
                if not self._working:
                    self._working = True
                    threading.Thread(target=self._work, daemon=True).start()

    def forget(self) -> None:
        """So that the same question is tried again: the Hub may be back."""
        self._asked = None

    def _work(self) -> None:
        while True:
            with self._lock:
                job, self._next = self._next, None
                if job is None:
                    self._working = False
                    return
            supposition, hardware, answered = job
            try:
                self.verdict = judge(supposition, self._read_shape(supposition.model), hardware)
            except Exception as error:
                known = isinstance(error, GpuplanError)
                self.verdict = PreviewResult(supposition, remark=str(error) if known else first_line(error))
            answered()


def judge(supposition: PreviewQuery, shape: ModelShape, hardware: Hardware) -> PreviewResult:
    prompt_tokens = _tokens(supposition.input_tokens, "Tokens in")
    workload = Workload(prompt_tokens, prompt_tokens, _tokens(supposition.new_tokens, "Tokens out"))
    devices = supposition.devices.strip(" ,") or None
    constraints = Constraints(devices=devices, **PRECISIONS[supposition.precision])
    plan = make_plan(shape, snapshot(devices) if names_cpu(devices or "") else hardware, workload, constraints)
    if shape.context_tokens and prompt_tokens >= shape.context_tokens:
        return PreviewResult(
            supposition, plan, f"The context holds {shape.context_tokens:,} tokens: such prompts would fail."
        )
    return PreviewResult(supposition, plan)


def _tokens(typed: str, what: str) -> int:
    digits = typed.strip().replace(",", "")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10 and 1 <= int(digits) <= MAX_TOKENS):
        raise BadInput(f"{what} must be a whole number from 1 to {MAX_TOKENS:,}.")
    return int(digits)
