"""Build and write a run's report. docs/commands.md lists its fields."""

import functools
import json
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol, cast

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.events import Recovery
from gpuplan.launcher.ipc.report import (
    DevicePeak,
    ModelRecord,
    Provenance,
    RecoveryRecord,
    Report,
    ScoreSummary,
    StepReport,
)
from gpuplan.launcher.offline.output_rows import Tally
from gpuplan.launcher.offline.steps import RunContext
from gpuplan.launcher.offline.work_items import WorkItems
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.planner.hardware.packages import package_version
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.units import MIB

MAX_REPORT_BYTES = 64 * MIB  # far beyond any real one


class StepFigures(Protocol):
    """A step that has run a model, or found its answers in the journal."""

    resumed_rows: bytearray
    new_rows: bytearray

    @property
    def items(self) -> WorkItems: ...

    def step_report(self) -> StepReport: ...


def new_report(
    context: RunContext,
    tally: Tally,
    steps: Sequence[StepFigures],
    checkpoints: Sequence[Checkpoint],
    recoveries: Sequence[Recovery],
) -> Report:
    """The report, but for what the metrics' steps add."""
    output = context.config.output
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
        rows_cut_off=tally.cut_off,
        rows_truncated=tally.truncated,
        rows_resumed=resumed_rows.bit_count(),
        rows_with_empty_cells=_in_any(step.items.has_empty_cell for step in steps).bit_count(),
        errors=tally.errors,
        scores={name: cast(ScoreSummary, summary.to_json()) for name, summary in tally.scores.items()},
        agreement={one.title: pairs.measure(one.measures) for one, pairs in tally.agreements.items()},
        prompt_tokens=sum(report["prompt_tokens"] for report in reports),
        computed_prompt_tokens=sum(report["computed_prompt_tokens"] for report in reports),
        new_tokens=sum(report["new_tokens"] for report in reports),
        load_seconds=sum((report["load_seconds"] for report in reports), 0.0),
        generate_seconds=sum((report["generate_seconds"] for report in reports), 0.0),
        devices=reports[0]["devices"] if len(reports) == 1 else [by_device[key] for key in sorted(by_device)],
        output=str(output) if output else None,
        recoveries=[RecoveryRecord(kind=one.kind, text=one.text, devices=one.devices) for one in recoveries],
        plan=reports[0]["plan"] if reports else None,
        steps=reports,
        bertscore_plan=None,
        provenance=_provenance(context, checkpoints),
    )


def model_record(checkpoint: Checkpoint) -> ModelRecord:
    adapter = model_record(checkpoint.adapter) if checkpoint.adapter else None
    return ModelRecord(name=checkpoint.name, commit=checkpoint.commit, adapter=adapter)


def _provenance(context: RunContext, checkpoints: Sequence[Checkpoint]) -> Provenance:
    job = context.config.job
    packages = ["gpuplan", "torch", "transformers", *(["vllm"] if context.config.constraints.engine == "vllm" else [])]
    return Provenance(
        job=job.model_dump(mode="json", exclude_unset=True),
        models=list(map(model_record, checkpoints)),
        seed=context.journal.note("seed") if job.seed is None else job.seed,
        versions={name: package_version(name) for name in packages} | {"driver": context.executor.driver},
    )


def _in_any(flags: Iterable[bytearray]) -> int:
    """A bit for each row, which is set if any of these has a 1 there."""
    return functools.reduce(operator.or_, map(int.from_bytes, flags), 0)


def device_peaks(pool: WorkerPool) -> list[DevicePeak]:
    peaks = [
        DevicePeak(
            index=placement.device.index,
            node=placement.device.node,
            predicted_peak_bytes=placement.footprint.peak_bytes,
            measured_peak_bytes=measured_bytes,
        )
        for placement, measured_bytes in pool.peaks.values()
    ]
    return sorted(peaks, key=lambda peak: (peak["node"] or "", peak["index"]))


def write_report(path: Path, report: Report) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # it was there at the start
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise GpuplanError(f"cannot write the report {path}: {error.strerror}. The output is written.") from None


def is_report(path: Path) -> bool:
    """True if the file is an earlier run's report, and so may be replaced."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(MAX_REPORT_BYTES))
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and {"rows", "rows_failed", "recoveries"} <= content.keys()
