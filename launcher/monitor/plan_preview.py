"""How a model would fit right now, for someone who is typing."""

import threading
from collections.abc import Callable, Hashable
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
REPLAN_BYTES = 256 * MIB  # free memory that moves by less is not worth a new plan


@dataclass(frozen=True)
class PreviewQuery:
    """The fit screen's fields, each as it was typed."""

    model: str
    precision: str = "auto"
    input_tokens: str = "512"
    new_tokens: str = "256"
    devices: str = ""


@dataclass(frozen=True)
class PreviewResult:
    query: PreviewQuery
    plan: Plan | None = None
    remark: str | None = None  # a warning; or, with no plan, why there is none


class PlanPreview:
    """Plans on a thread of its own, and owns the latest `result`. Of the queries that come meanwhile, the last wins."""

    def __init__(self, read_shape: Callable[[str], ModelShape] = shape_of) -> None:
        self.result: PreviewResult | None = None
        self._read_shape = read_shape
        self._last_key: Hashable = None
        self._pending: tuple[PreviewQuery, Hardware, Callable[[], object]] | None = None
        self._lock = threading.Lock()
        self._working = False

    def submit(self, query: PreviewQuery, hardware: Hardware, on_result: Callable[[], object]) -> None:
        """Plan again, unless the query and the free memory are as they were."""
        key = query, tuple((d.uuid, d.free_bytes // REPLAN_BYTES, d.closed) for d in hardware.devices)
        with self._lock:
            if key == self._last_key:
                return
            self._last_key = key
            self._pending = query, hardware, on_result
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, daemon=True).start()

    def invalidate(self) -> None:
        """Let the same query be tried again: the Hub may be back."""
        self._last_key = None

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._pending is None:
                    self._working = False
                    return
                query, hardware, on_result = self._pending
                self._pending = None
            try:
                self.result = preview(query, self._read_shape(query.model), hardware)
            except GpuplanError as error:
                self.result = PreviewResult(query, remark=str(error))
            except Exception as error:
                self.result = PreviewResult(query, remark=first_line(error))
            on_result()


def preview(query: PreviewQuery, shape: ModelShape, hardware: Hardware) -> PreviewResult:
    prompt_tokens = _parse_tokens(query.input_tokens, "Tokens in")
    new_tokens = _parse_tokens(query.new_tokens, "Tokens out")
    workload = Workload(prompt_tokens=prompt_tokens, longest_prompt_tokens=prompt_tokens, new_tokens=new_tokens)
    devices = query.devices.strip(" ,") or None
    if devices and names_cpu(devices):
        hardware = snapshot(devices)
    plan = make_plan(shape, hardware, workload, Constraints(devices=devices, **PRECISIONS[query.precision]))
    remark = None
    if shape.context_tokens and prompt_tokens >= shape.context_tokens:
        remark = f"The context holds {shape.context_tokens:,} tokens: such prompts would fail."
    return PreviewResult(query, plan, remark)


def _parse_tokens(typed: str, what: str) -> int:
    digits = typed.strip().replace(",", "")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10 and 1 <= int(digits) <= MAX_TOKENS):
        raise BadInput(f"{what} must be a whole number from 1 to {MAX_TOKENS:,}.")
    return int(digits)
