"""`--after`: wait until another run has ended."""

import os
import time

from gpuplan.launcher.ipc.commands import InMemoryTable, RunConfig
from gpuplan.launcher.ipc.events import Emit, Notice, Waiting
from gpuplan.launcher.monitor.registry import list_runs
from gpuplan.launcher.monitor.run_state import RunState

POLL_SECONDS = 0.5


def wait_for_run(run_id: str | None, emit: Emit) -> None:
    """Return once that run has ended, however it does."""
    run = _find(run_id)
    if run and not run.ended:
        emit(Waiting(f"Waiting until run {run.id} ({run.output or run.source}) has ended."))
    while run and not run.ended:
        time.sleep(POLL_SECONDS)
        run = _find(run_id)
    if run and run.exit_status and not run.serves:
        emit(Notice(f"Run {run.id} ended with exit status {run.exit_status}. This one starts anyway.", warning=True))


def may_await_its_input(config: RunConfig) -> bool:
    """True if the table may be, or hold, what the awaited run has yet to write."""
    run, source = _find(config.hooks.after), config.data.source
    if run is None or run.ended or isinstance(source, InMemoryTable) or source == "-":
        return False
    paths = [source] if isinstance(source, str) else source
    return any(
        not os.path.isfile(path) or os.path.realpath(path) == os.path.realpath(run.output or "") for path in paths
    )


def _find(run_id: str | None) -> RunState | None:
    return next((run for run in list_runs() if run.id == run_id), None) if run_id else None
