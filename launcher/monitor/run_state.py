"""A run as a viewer sees it: its events, folded into one value of bounded size."""

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Literal, NamedTuple, cast

from gpuplan.errors import INTERRUPTED, ROWS_FAILED
from gpuplan.launcher.ipc import events
from gpuplan.launcher.ipc.commands import RunConfig, ServeConfig
from gpuplan.launcher.ipc.events import Answered, Downloading, Failed, Progress
from gpuplan.launcher.ipc.report import ReportSummary, ScoreSummary
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Plan

MAX_ENTRIES = {"answers": 60, "failures": 60, "happenings": 200}  # of each log, by its field in `RunState`
MAX_RATES = 400
MAX_CHARACTERS = 100_000  # of one prompt or answer

Action = Literal["pause", "continue", "stop", "detach"]
Phase = Literal[
    "planning", "waiting", "loading", "running", "scoring", "paused", "idle", "done", "stopped", "failed", "lost"
]


@dataclass(frozen=True)
class LogEntry:
    at: float  # seconds since the epoch
    text: str
    warning: bool = False


class RowCounts(NamedTuple):
    done: int
    total: int
    failed: int


@dataclass(frozen=True, kw_only=True)
class RunState:
    """All that a viewer shows of one run.

    The supervisor folds its events into one of these, and each viewer holds a copy. It is immutable, so threads
    share it with no lock. The field names are the stored format of run records and of watch.json.
    """

    id: str
    pid: int  # the supervisor's
    host: str
    model: str
    source: str
    output: str | None
    folder: str
    started_at: float
    updated_at: float
    plan: Plan | None = None
    progress: Progress | None = None
    rates: tuple[float, ...] = ()  # tokens a second
    answers: tuple[Answered, ...] = ()
    failures: tuple[Answered, ...] = ()
    happenings: tuple[LogEntry, ...] = ()  # the event log
    report: ReportSummary | None = None
    failure: Failed | None = None
    lost: bool = False  # its process has gone with no final event
    download: Downloading | None = None  # while there is one
    serves: bool = False  # then `source` is its URL
    waiting: bool | None = None  # for memory; None in a record that lacks the field
    num_appended: dict[str, int] = field(default_factory=dict)  # to each log, counting entries since dropped

    @classmethod
    def of(cls, config: RunConfig | ServeConfig, pid: int) -> "RunState":
        """The state at the start. The id follows the run's folder, so a resumed run replaces the one before it."""
        host = socket.gethostname()
        folder = os.path.abspath(config.folder)
        now = time.time()
        output = None
        if isinstance(config, ServeConfig):
            source = config.url
        else:
            source = _source_label(config.data.source)
            output = os.path.abspath(config.output) if config.output else None
        return cls(
            id=blake2b(os.fsencode(f"{host}:{folder}"), digest_size=4).hexdigest(),
            pid=pid,
            host=host,
            model=", ".join(config.job.models),
            source=source,
            output=output,
            folder=folder,
            started_at=now,
            updated_at=now,
            serves=isinstance(config, ServeConfig),
            waiting=False,
        )

    @property
    def ended(self) -> bool:
        return self.lost or self.report is not None or self.failure is not None

    @property
    def exit_status(self) -> int:
        if self.report is not None:
            return exit_status_of(self.report)
        if self.failure:
            return self.failure.exit_status
        return 1 if self.lost else 0

    @property
    def phase(self) -> Phase:
        if self.lost:
            return "lost"
        if self.ended:
            if self.exit_status == INTERRUPTED:
                return "stopped"
            return "failed" if self.failure else "done"
        if self._is_waiting:
            return "waiting"
        if self.progress is None:
            return "loading" if self.plan else "planning"
        if self.progress.scoring:
            return "scoring"
        if self.progress.paused:
            return "paused"
        if not self.progress.workers:
            return "idle" if self.progress.asleep else "waiting"
        return "loading" if all(worker.state == "loading" for worker in self.progress.workers) else "running"

    @property
    def _is_waiting(self) -> bool:
        if self.waiting is not None:
            return self.waiting
        # A record with no such field has the wait only in its event log.
        if self.plan or self.progress:
            return False
        return any(entry.warning and entry.text.startswith("Waiting") for entry in self.happenings)

    @property
    def counts(self) -> RowCounts | None:
        if self.report:
            total = self.report["rows"]
            return RowCounts(total - self.report["rows_not_reached"], total, self.report["rows_failed"])
        if self.progress:
            return RowCounts(self.progress.rows_done, self.progress.rows, self.progress.rows_failed)
        return None

    @property
    def scores(self) -> dict[str, ScoreSummary]:
        if self.report:
            return self.report["scores"]
        return self.progress.scores if self.progress else {}

    def to_json(self) -> dict[str, object]:
        """The run's entry in `gpuplan watch --list --json`. It holds no row's text."""
        rows_done, rows, rows_failed = self.counts or (None, None, None)
        return {
            "id": self.id,
            "output": self.output,
            "state": self.phase,
            "model": self.model,
            "source": self.source,
            "host": self.host,
            "pid": self.pid,
            "started_at": self.started_at,
            "rows": rows,
            "rows_done": rows_done,
            "rows_failed": rows_failed,
            "exit_status": self.exit_status if self.ended else None,
        }

    def uses(self, device: Device) -> bool:
        """True if the run is on the device, or may yet be: with no plan, or while it waits, any device counts."""
        if self.plan is None or self.phase == "waiting":
            return True
        workers = self.progress.workers if self.progress else ()
        pids = {pid for worker in workers for pid in worker.pids}
        if any(process.pid in pids for process in device.processes):
            return True
        return any(placement.device.uuid == device.uuid for placement in self.plan.placements)

    def after(self, event: object, now: float) -> "RunState":
        """The state that follows an event."""
        state = replace(self, updated_at=now)
        match event:
            case events.Planned(plan):
                warnings = [LogEntry(now, text, warning=True) for text in plan.warnings]
                return replace(state, plan=plan, waiting=False).appended("happenings", warnings)
            case events.Waiting(text):
                return replace(state, waiting=True).appended("happenings", [LogEntry(now, text, warning=True)])
            case events.Notice(text, warning):
                return state.appended("happenings", [LogEntry(now, text, warning)])
            case events.Recovery(_, text):
                return state.appended("happenings", [LogEntry(now, text, warning=True)])
            case events.Downloading(done_bytes, total_bytes):
                return replace(state, download=event if done_bytes < total_bytes else None)
            case events.Progress():
                return state._after_progress(event)
            case events.Finished(report):
                summary = {key: value for key, value in report.items() if key in ReportSummary.__annotations__}
                return replace(state, report=cast(ReportSummary, summary))
            case events.Failed():
                return replace(state, failure=event)
        return state

    def appended(self, log: str, entries: Sequence[Answered | LogEntry]) -> "RunState":
        """With entries added to one of the logs, and its oldest dropped."""
        if not entries:
            return self
        kept = (*getattr(self, log), *entries)[-MAX_ENTRIES[log] :]
        total = self.num_appended.get(log, 0) + len(entries)
        return replace(self, num_appended=self.num_appended | {log: total}, **{log: kept})  # type: ignore[arg-type]

    def _after_progress(self, progress: Progress) -> "RunState":
        rates = self.rates
        if rates or any(worker.state != "loading" for worker in progress.workers):
            rates = (*rates, round(progress.tokens_per_second, 1))[-MAX_RATES:]
        rows = [_clipped(row) for row in progress.latest]
        return (
            replace(self, progress=replace(progress, latest=()), rates=rates, waiting=False)
            .appended("answers", [row for row in rows if row.error is None])
            .appended("failures", [row for row in rows if row.error is not None])
        )


def exit_status_of(report: ReportSummary) -> int:
    if report["rows_not_reached"]:
        return INTERRUPTED
    return ROWS_FAILED if report["rows_failed"] else 0


def _source_label(source: object) -> str:
    if isinstance(source, tuple):
        return f"{source[0]} and {len(source) - 1:,} more"
    if not isinstance(source, str):
        return "rows from Python"
    return "stdin" if source == "-" else source


def _clipped(row: Answered) -> Answered:
    return replace(row, prompt=_without_middle(row.prompt), answer=row.answer and _without_middle(row.answer))


def _without_middle(text: str) -> str:
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are not shown]\n{text[-half:]}"
