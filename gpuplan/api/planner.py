"""`gpuplan.inspect` and `gpuplan.plan`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from gpuplan.api.options import Options
from gpuplan.api.tables import as_records, to_data
from gpuplan.errors import BadInput
from gpuplan.job.spec.job import JobSource, read_job_or_model
from gpuplan.launcher.batch_job import is_scheduled
from gpuplan.launcher.frontend.assumed_prompts import assumed_prompts
from gpuplan.launcher.frontend.deployments import JobModel, PromptSizes, job_models, share_deadline
from gpuplan.launcher.frontend.kinds import with_usual_input
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.column_order import column_order_advice
from gpuplan.launcher.offline.storage.row_store import RowStore
from gpuplan.launcher.offline.storage.work_items import WorkItems
from gpuplan.launcher.sharing.board import Board
from gpuplan.launcher.sharing.ledger import unasked
from gpuplan.launcher.sharing.overview import Sharing, read_sharing
from gpuplan.planner.hardware.detect import names_cpu, snapshot
from gpuplan.planner.hardware.profiles import load_profile
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.plan import Plan, Workload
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

    sharing: Sharing = field(default_factory=Sharing)

    def to_json(self) -> dict[str, Any]:
        return self.sharing.added_to(super().to_json())

    def __str__(self) -> str:
        return hardware_text(self, self.sharing)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return hardware_html(self, self.sharing)


def inspect() -> PrintableHardware:
    """This machine's devices, their free memory, and who holds the rest."""
    hardware = snapshot()
    return PrintableHardware(**vars(hardware), sharing=read_sharing(hardware))


def plan(
    job: JobSource,
    data: Any = None,
    *,
    hardware: str | os.PathLike[str] | None = None,
    input_tokens: int | None = None,
    rows: int | None = None,
    **options: Any,
) -> PrintablePlan:
    """How a job file or a model would run. No weights are fetched. If nothing fits, `fits` is False."""
    given, keys = Options.and_job_keys(options)
    spec = with_usual_input(read_job_or_model(job, keys))
    if any(count is not None and count < 1 for count in (input_tokens, rows)):
        raise BadInput("`input_tokens` and `rows` must be 1 or more.")
    flags = given.constraints
    if hardware and names_cpu(flags.devices or "") and flags.is_configured("devices"):
        flags = replace(flags.without_default("devices"), devices=None)
    if hardware and names_cpu(flags.devices or ""):
        raise BadInput("--devices cpu means this machine's CPU, so it cannot go with --hardware.")
    machine = load_profile(os.fspath(hardware)) if hardware else snapshot(flags.devices, flags.min_devices)
    if not hardware and not is_scheduled():
        machine = unasked(machine, Board())
    row_store = None if data is None else RowStore(spec, to_data(spec, as_records(spec, data), given))
    if not spec.named_tasks:
        raise BadInput("this job is metrics alone, so there is no model to plan for.")
    notes = [*filter(None, [machine.fault]), *machine.notes]
    if options.get("wait") or options.get("grow"):  # a config file's are about runs
        machine = machine.emptied()
        notes.append("This is the plan for when everyone else has left.")
    models = job_models(spec, flags)
    chain = Chain(spec, row_store, models) if row_store else None
    items = {model: chain.foreseen_items(model.tasks) for model in chain.models_in_order} if chain else {}

    @cache
    def prompts_of(model: JobModel) -> PromptSizes:
        _check_input_tokens(model, input_tokens)
        if chain is None:
            return assumed_prompts(model, input_tokens, rows)
        return _resized(chain.measured_prompts(model, items[model]), input_tokens, rows)

    share_deadline(models, prompts_of, lambda deployment: deployment.plan_on(machine))
    plans = [
        _noted(model.deployment(prompts_of(model)).plan_on(machine), items.get(model)) for model in items or models
    ]
    first, *later = sorted(plans, key=lambda one: one.fits)  # a refusal stands for the whole job
    return replace(PrintablePlan(**vars(first)), reasons=(*notes, *first.reasons), later=tuple(later))


def _resized(measured: PromptSizes, input_tokens: int | None, rows: int | None) -> PromptSizes:
    """A table's prompts, with the length and the number that the caller gives instead."""
    workload = measured.workload
    if input_tokens:
        workload = Workload(
            input_tokens, input_tokens, workload.new_tokens, rows=workload.rows, repeated_rows=workload.repeated_rows
        )
    if rows:
        workload = replace(workload, rows=rows, repeated_rows=0)
    return measured._replace(workload=workload)


def _check_input_tokens(model: JobModel, input_tokens: int | None) -> None:
    context = model.info.shape.context_tokens
    are_cut = not model.info.shape.generates or all(args.task.too_long != "error" for args in model.tasks.values())
    if context and input_tokens and input_tokens >= context and not are_cut:
        raise BadInput(
            f"the model's context holds {context:,} tokens, so prompts of {input_tokens:,} would fail. "
            "Plan for shorter ones, or set `too_long: truncate`."
        )


def _noted(decided: Plan, items: WorkItems | None) -> Plan:
    """Add what the user should know of the table, or of there being none."""
    notes: Iterable[str] = ()
    if items is None and decided.shape.reads_images:
        notes = ["Images are counted only when a table is given."]
    elif items is not None and decided.backend.prefix_caching:
        notes = column_order_advice(items)
    return replace(decided, reasons=(*notes, *decided.reasons))
