"""`gpuplan.inspect` and `gpuplan.plan`."""

import os
from dataclasses import replace
from typing import Any

from gpuplan.api.options import JobSource, Options
from gpuplan.api.tables import as_records, to_data
from gpuplan.errors import BadInput
from gpuplan.job.spec import read_job, read_job_or_model
from gpuplan.launcher.frontend.processor import ModelInfo
from gpuplan.launcher.frontend.workload import assumed_workload, job_constraints
from gpuplan.launcher.offline.column_order import column_order_advice
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.offline.workload import measure_workload
from gpuplan.planner.hardware.detect import names_cpu, snapshot
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Plan
from gpuplan.planner.planner import make_plan
from gpuplan.tui.plain.render import plan_text, printable


class PrintablePlan(Plan):
    """A plan that `print` and a notebook show as the command does."""

    def __str__(self) -> str:
        return plan_text(self) if self.fits else printable(self.refusal or "")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def inspect() -> Hardware:
    """This machine's devices, their free memory, and who holds the rest."""
    return snapshot()


def plan(
    job: JobSource,
    data: Any = None,
    *,
    hardware: str | os.PathLike[str] | None = None,
    input_tokens: int | None = None,
    max_new_tokens: int | None = None,
    rows: int | None = None,
    **options: Any,
) -> Plan:
    """How a job file or a model would run. No weights are fetched. If nothing fits, `fits` is False."""
    given = Options.of(options)
    spec = read_job_or_model(job)
    if max_new_tokens is not None:
        spec = read_job(spec.model_dump(exclude_unset=True) | {"max_new_tokens": max_new_tokens})
    if any(count is not None and count < 1 for count in (input_tokens, rows)):
        raise BadInput("`input_tokens` and `rows` must be 1 or more.")
    constraints = job_constraints(spec, given.constraints)
    if hardware and names_cpu(constraints.devices or ""):
        raise BadInput("--devices cpu means this machine's CPU, so it cannot go with --hardware.")
    machine = load_profile(os.fspath(hardware)) if hardware else snapshot(constraints.devices, constraints.min_devices)
    row_store = None if data is None else RowStore(spec, to_data(spec, as_records(spec, data), given))
    if not spec.model:
        raise BadInput("this job is metrics alone, so there is no model to plan for.")
    model = ModelInfo.of(spec)
    processors = [model.processor(task) for task in row_store.tasks] if row_store else []
    measured = row_store and measure_workload(row_store, model.shape.name, processors)
    workload = assumed_workload(model.shape, input_tokens, spec.max_new_tokens, rows)
    if measured:
        repeated_rows = 0 if rows else measured.repeated_rows
        workload = replace(
            workload if input_tokens else measured, rows=rows or measured.rows, repeated_rows=repeated_rows
        )
    notes = [*filter(None, [machine.fault]), *machine.notes]
    if given.wait or given.grow:
        machine = machine.emptied()
        notes.append("This is the plan for when everyone else has left.")
    decided = make_plan(model.shape, machine, workload, constraints)
    if row_store and decided.backend.prefix_caching:
        notes += column_order_advice(row_store)
    context = model.shape.context_tokens
    if context and workload.longest_prompt_tokens >= context:
        notes.append(f"The model's context holds {context:,} tokens, so prompts of this length would fail.")
    return replace(PrintablePlan(**vars(decided)), reasons=(*notes, *decided.reasons))
