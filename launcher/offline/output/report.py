"""Build and write a run's report. docs/commands.md lists its fields."""

import functools
import json
import operator
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from gpuplan.errors import GpuplanError
from gpuplan.job.spec.job import Job
from gpuplan.job.spec.task import MODEL_KEYS
from gpuplan.launcher.ipc.events import Recovery
from gpuplan.launcher.ipc.report import (
    CutFigures,
    ModelRecord,
    Provenance,
    RecoveryRecord,
    Report,
    StepReport,
)
from gpuplan.launcher.offline.chain import Chain
from gpuplan.launcher.offline.output.tally import Tally
from gpuplan.launcher.offline.steps.base import RunContext
from gpuplan.launcher.offline.steps.model_run import ModelRun
from gpuplan.launcher.offline.storage.task_items import TaskItems
from gpuplan.planner.backends import VLLM
from gpuplan.planner.hardware.packages import package_version
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.privacy import Readers, write_file


class StepFigures(Protocol):
    """A step that has run a model, or found its answers in the journal."""

    resumed_rows: bytearray
    new_rows: bytearray

    @property
    def items(self) -> TaskItems: ...

    def step_report(self) -> StepReport: ...


def new_report(
    context: RunContext,
    chain: Chain,
    tally: Tally,
    steps: Sequence[StepFigures],
    model_runs: Sequence[ModelRun],
    recoveries: Sequence[Recovery],
    warnings: Sequence[str],
) -> Report:
    """The report, but for what the metrics' steps add."""
    output = None if context.shard else context.config.output
    reports = [step.step_report() for step in steps]
    resumed_rows = _in_any(step.resumed_rows for step in steps) & ~_in_any(step.new_rows for step in steps)
    # The highest peak comes last, and so stands for its device.
    peaks = sorted((peak for report in reports for peak in report["devices"]), key=lambda p: p["measured_peak_bytes"])
    by_device = {(peak["node"] or "", peak["index"]): peak for peak in peaks}
    return Report(
        rows=context.row_store.n_rows,
        rows_failed=tally.failed,
        rows_not_reached=tally.not_reached,
        rows_empty=tally.empty,
        rows_left_out=tally.left_out,
        rows_cut_off=tally.cut_off,
        rows_truncated=tally.truncated,
        cut=_cut_figures(chain, tally),
        rows_resumed=resumed_rows.bit_count(),
        rows_with_empty_cells=_in_any(step.items.has_empty_cell for step in steps).bit_count(),
        errors=tally.errors,
        scores=tally.statistics.scores(),
        agreement=tally.statistics.agreement(),
        differences=tally.statistics.differences(),
        prompt_tokens=sum(report["prompt_tokens"] for report in reports),
        computed_prompt_tokens=sum(report["computed_prompt_tokens"] for report in reports),
        new_tokens=sum(report["new_tokens"] for report in reports),
        load_seconds=sum((report["load_seconds"] for report in reports), 0.0),
        generate_seconds=sum((report["generate_seconds"] for report in reports), 0.0),
        devices=reports[0]["devices"] if len(reports) == 1 else [by_device[key] for key in sorted(by_device)],
        output=str(output) if output else None,
        warnings=list(dict.fromkeys(warnings)),
        recoveries=[RecoveryRecord(kind=one.kind, text=one.text, devices=one.devices) for one in recoveries],
        plan=reports[0]["plan"] if reports else None,
        steps=reports,
        bertscore_plan=None,
        provenance=_provenance(context, model_runs),
    )


def model_record(checkpoint: Checkpoint) -> ModelRecord:
    adapter = model_record(checkpoint.adapter) if checkpoint.adapter else None
    return ModelRecord(name=checkpoint.name, commit=checkpoint.commit, adapter=adapter)


def _cut_figures(chain: Chain, tally: Tally) -> dict[str, CutFigures]:
    return {
        chain.outputs.names[column]: CutFigures(
            input=counts["input"],
            thinking=counts["thinking"],
            answer=counts["answer"],
            answer_limit="the field's own limit, as in `text 200`" if processor.task.fields else "`max_new_tokens`",
        )
        for (column, counts), processor in zip(tally.cuts.items(), chain.processors.values(), strict=True)
    }


def _job_as_run(job: Job, model_runs: Sequence[ModelRun], seed: int | None) -> dict[str, Any]:
    """The job's keys, with all that flags, the plan or chance have settled, so that it gives the same table again."""
    keys: dict[str, Any] = job.model_dump(mode="json", exclude_unset=True) | ({} if seed is None else {"seed": seed})
    names = list(job.named_tasks)
    for run in model_runs:
        if run.made_with and run.made_with.fp8_cache:
            keys["kv_dtype"] = "fp8"
        if run.model.source.model_keys == job.model_keys and len(model_runs) == 1:
            keys |= run.pinned_keys
        for name in (names[index] for index in run.model.processors if job.tasks):
            if len(model_runs) > 1 or job.tasks[name].model_fields_set & set(MODEL_KEYS):
                keys["tasks"][name] |= run.pinned_keys
    for section in (keys, *keys.get("tasks", {}).values(), *keys.get("metrics", ())):
        for key in section.keys() & {"model", "adapter", "bertscore_model"}:
            if section[key] and os.path.isdir(section[key]):  # so that it is found from any folder
                section[key] = os.path.abspath(section[key])
    return keys


def _provenance(context: RunContext, model_runs: Sequence[ModelRun]) -> Provenance:
    job = context.config.job
    seed = context.journal.note("seed") if job.seed is None else job.seed
    engines = [run.made_with.engine if run.made_with else None for run in model_runs]
    packages = ["gpuplan", "torch", "transformers", *([VLLM.name] if VLLM.name in engines else [])]
    return Provenance(
        job=_job_as_run(job, model_runs, seed),
        models=[model_record(run.model.info.checkpoint) for run in model_runs],
        engines=engines,
        seed=seed,
        versions={name: package_version(name) for name in packages} | {"driver": context.executor.driver},
    )


def _in_any(flags: Iterable[bytearray]) -> int:
    """A bit for each row, which is set if any of these has a 1 there."""
    return functools.reduce(operator.or_, map(int.from_bytes, flags), 0)


def write_report(path: Path, report: Report, readers: Readers) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # it was there at the start
        write_file(path, f"{json.dumps(report, indent=2)}\n".encode(), readers)
    except OSError as error:
        raise GpuplanError(f"cannot write the report {path}: {error.strerror}. The output is written.") from None
