"""`gpuplan.inspect` and `gpuplan.plan`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from gpuplan.api.options import Options
from gpuplan.api.tables import as_records, to_data
from gpuplan.errors import BadInput
from gpuplan.job.spec import Job, JobSource, read_job_or_model
from gpuplan.job.task import ModelTask, Task
from gpuplan.launcher.frontend.model_info import ModelInfo, kind_of
from gpuplan.launcher.frontend.workload import assumed_workload, task_constraints
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.column_order import column_order_advice
from gpuplan.launcher.offline.job_models import JobModel, job_models
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.offline.workload import MAX_SCORED_TOKENS
from gpuplan.planner.hardware.detect import names_cpu, snapshot
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Plan
from gpuplan.planner.planner import make_plan
from gpuplan.tui.notebook import hardware_html, plan_html
from gpuplan.tui.plain.render import hardware_text, plan_text, printable


@dataclass(frozen=True)
class PrintablePlan(Plan):
    """A plan that `print` shows as the command does, and a notebook as tables."""

    later: tuple[Plan, ...] = ()  # of the job's other models, each as if it were alone on the machine

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"later": [plan.to_json() for plan in self.later]}

    def __str__(self) -> str:
        return "\n\n".join(map(plan_text, (self, *self.later))) if self.fits else printable(self.refusal or "")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return "".join(map(plan_html, (self, *self.later)))


@dataclass(frozen=True)
class PrintableHardware(Hardware):
    """A machine that `print` shows as the command does, and a notebook as tables."""

    def __str__(self) -> str:
        return hardware_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return hardware_html(self)


def inspect() -> PrintableHardware:
    """This machine's devices, their free memory, and who holds the rest."""
    return PrintableHardware(**vars(snapshot()))


def plan(
    job: JobSource,
    data: Any = None,
    *,
    hardware: str | os.PathLike[str] | None = None,
    input_tokens: int | None = None,
    max_new_tokens: int | None = None,
    rows: int | None = None,
    **options: Any,
) -> PrintablePlan:
    """How a job file or a model would run. No weights are fetched. If nothing fits, `fits` is False."""
    given, keys = Options.and_job_keys(options)
    spec = read_job_or_model(job, keys if max_new_tokens is None else keys | {"max_new_tokens": max_new_tokens})
    if any(count is not None and count < 1 for count in (input_tokens, rows)):
        raise BadInput("`input_tokens` and `rows` must be 1 or more.")
    flags = given.constraints
    if hardware and names_cpu(flags.devices or ""):
        raise BadInput("--devices cpu means this machine's CPU, so it cannot go with --hardware.")
    machine = load_profile(os.fspath(hardware)) if hardware else snapshot(flags.devices, flags.min_devices)
    row_store = None if data is None else RowStore(spec, to_data(spec, as_records(spec, data), given))
    if not spec.named_tasks:
        raise BadInput("this job is metrics alone, so there is no model to plan for.")
    notes = [*filter(None, [machine.fault]), *machine.notes]
    if given.wait or given.grow:
        machine = machine.emptied()
        notes.append("This is the plan for when everyone else has left.")
    if row_store is None:
        plans = [_assumed_plan(task, tasks, machine, flags, input_tokens, rows) for task, tasks in _by_model(spec)]
    else:
        chain = Chain(spec, row_store, job_models(spec, flags))
        chain.share_deadline(lambda deployment: deployment.plan_on(machine))
        models = dict.fromkeys(stage.model for stage in chain.stages)
        plans = [_measured_plan(chain, model, machine, input_tokens, rows) for model in models]
    first, *later = sorted(plans, key=lambda one: one.fits)  # a refusal stands for the whole job
    return replace(PrintablePlan(**vars(first)), reasons=(*notes, *first.reasons), later=tuple(later))


def _by_model(job: Job) -> list[tuple[ModelTask, dict[str, ModelTask]]]:
    groups: dict[object, dict[str, ModelTask]] = {}
    for name, task in job.named_tasks.items():
        groups.setdefault((task.model_keys, task.kind == "embed"), {})[name] = task
    return [(next(iter(tasks.values())), tasks) for tasks in groups.values()]


def _assumed_plan(
    source: ModelTask,
    tasks: dict[str, ModelTask],
    machine: Hardware,
    flags: Constraints,
    input_tokens: int | None,
    rows: int | None,
) -> Plan:
    """With no table. It needs only the model's config."""
    constraints = task_constraints(source, tasks, flags)
    info = ModelInfo.of(source)
    shape = info.shape.with_images() if any(task.images for task in tasks.values()) else info.shape
    kinds = [kind_of(task, info.checkpoint) for task in tasks.values()]
    limits = (task.max_new_tokens for task, kind in zip(tasks.values(), kinds, strict=True) if kind == "generate")
    _check_input_tokens(shape, input_tokens, tasks.values())
    workload = assumed_workload(shape, input_tokens, max(limits, default=0 if shape.encoder_only else 1), rows)
    if "score" in kinds:
        workload = replace(workload, scored_tokens=MAX_SCORED_TOKENS)
    notes = ["Images are counted only when a table is given."] if shape.reads_images else []
    return _noted(make_plan(shape, machine, workload, constraints), notes)


def _measured_plan(
    chain: Chain, model: JobModel, machine: Hardware, input_tokens: int | None, rows: int | None
) -> Plan:
    items = chain.foreseen_items(model.processors)
    deployment = chain.deployment(model, items)
    _check_input_tokens(deployment.shape, input_tokens, [one.task for one in model.processors.values()])
    measured = deployment.workload
    workload = assumed_workload(deployment.shape, input_tokens, measured.new_tokens, None) if input_tokens else measured
    workload = replace(workload, rows=rows or measured.rows, repeated_rows=0 if rows else measured.repeated_rows)
    decided = replace(deployment, workload=workload).plan_on(machine)
    return _noted(decided, column_order_advice(items) if decided.backend.prefix_caching else ())


def _check_input_tokens(shape: ModelShape, input_tokens: int | None, tasks: Iterable[Task]) -> None:
    context = shape.context_tokens
    are_cut = shape.encoder_only or all(task.too_long == "truncate" for task in tasks)
    if context and input_tokens and input_tokens >= context and not are_cut:
        raise BadInput(
            f"the model's context holds {context:,} tokens, so prompts of {input_tokens:,} would fail. "
            "Plan for shorter ones, or set `too_long: truncate`."
        )


def _noted(decided: Plan, notes: Iterable[str]) -> Plan:
    return replace(decided, reasons=(*notes, *decided.reasons))
