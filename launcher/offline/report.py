"""The figures of a run's report. docs/commands.md lists them."""

import json
from pathlib import Path
from typing import Any

from gpuplan.errors import GpuplanError
from gpuplan.launcher.offline.feeder import Answering
from gpuplan.launcher.offline.output_rows import Tally
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.pool.executor import WorkerPool


def row_figures(row_store: RowStore, tally: Tally, rows_resumed: int) -> dict[str, Any]:
    return {
        "rows": row_store.n_rows,  # first, which is how an old report is told from a file of the user's
        **{f"rows_{name}": tally.rows[name] for name in ("failed", "not_reached", "empty", "cut_off", "truncated")},
        "rows_resumed": rows_resumed,
        "rows_with_empty_cells": row_store.rows_with_empty_cells,
        "errors": tally.errors,
        "scores": {name: summary.to_json() for name, summary in tally.scores.items()},
    }


def work_figures(done: Answering | None, pool: WorkerPool | None) -> dict[str, Any]:
    if done is None or pool is None:
        return {"prompt_tokens": 0, "new_tokens": 0, "load_seconds": 0.0, "generate_seconds": 0.0, "devices": []}
    ready_at = done.ready_at or done.ended_at
    return {
        "prompt_tokens": done.prompt_tokens,
        "new_tokens": done.new_tokens,
        "load_seconds": ready_at - done.started_at,
        "generate_seconds": max(0.0, done.ended_at - ready_at),
        "devices": [
            {
                "index": p.device.index,
                "node": p.device.node,
                "predicted_peak_bytes": p.footprint.peak_bytes,
                "measured_peak_bytes": peak,
            }
            for p, peak in sorted(pool.peaks.values(), key=lambda entry: (entry[0].device.node, entry[0].device.index))
        ],
    }


def write_report(path: Path, report: dict[str, Any]) -> None:
    try:
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise GpuplanError(f"cannot write the report {path}: {error.strerror}. The output is written.") from None
