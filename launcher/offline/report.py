"""Build and write a run's report. docs/commands.md lists its fields."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from gpuplan.errors import GpuplanError
from gpuplan.launcher.ipc.events import Recovery
from gpuplan.launcher.ipc.report import DevicePeak, RecoveryRecord, Report, ScoreSummary
from gpuplan.launcher.offline.output_rows import Tally
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.pool.interface import WorkerPool

MAX_REPORT_BYTES = 64 * 2**20  # far beyond any real one


def new_report(
    row_store: RowStore,
    tally: Tally,
    output: Path | None,
    recoveries: Sequence[Recovery],
    journalled_plan: dict[str, Any] | None,
) -> Report:
    """The report of a run in which no worker was started. Each step then fills in what it did."""
    return Report(
        rows=row_store.n_rows,
        rows_failed=tally.failed,
        rows_not_reached=tally.not_reached,
        rows_empty=tally.empty,
        rows_cut_off=tally.cut_off,
        rows_truncated=tally.truncated,
        rows_resumed=0,
        rows_with_empty_cells=row_store.rows_with_empty_cells,
        errors=tally.errors,
        scores={name: cast(ScoreSummary, summary.to_json()) for name, summary in tally.scores.items()},
        prompt_tokens=0,
        computed_prompt_tokens=0,
        new_tokens=0,
        load_seconds=0.0,
        generate_seconds=0.0,
        devices=[],
        output=str(output) if output else None,
        recoveries=[RecoveryRecord(kind=one.kind, text=one.text, devices=one.devices) for one in recoveries],
        plan=journalled_plan,
        bertscore_plan=None,
    )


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
