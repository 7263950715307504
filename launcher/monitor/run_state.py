"""A run as a viewer sees it: its events, folded into one value of bounded size."""

import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from hashlib import blake2b
from typing import Any, Literal

from gpuplan.errors import INTERRUPTED, ROWS_FAILED
from gpuplan.launcher.ipc import events
from gpuplan.launcher.ipc.commands import RunConfig, ServeConfig
from gpuplan.launcher.ipc.events import Answered, Downloading, Failed, Progress
from gpuplan.launcher.monitor.codec import decode_fields, encode
from gpuplan.planner.hardware.types import Device
from gpuplan.planner.plan import Plan

VERSION = 1  # of the files, and of what goes over the socket
KEPT = {"answers": 60, "failures": 60, "happenings": 200}
KEPT_RATES = 400
MAX_CHARACTERS = 100_000  # of one prompt or answer

Action = Literal["pause", "continue", "stop", "detach"]
Phase = Literal["planning", "waiting", "loading", "running", "scoring", "paused", "done", "stopped", "failed", "lost"]


@dataclass(frozen=True)
class LogEntry:
    at: float
    text: str
    warning: bool = False


@dataclass(frozen=True)
class RunState:
    id: str
    pid: int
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
    happenings: tuple[LogEntry, ...] = ()
    report: dict[str, Any] | None = None
    failure: Failed | None = None
    lost: bool = False  # its process has gone without a last word
    download: Downloading | None = None  # while there is one
    serves: bool = False  # then `source` is its URL

    @classmethod
    def of(cls, order: RunConfig | ServeConfig, pid: int) -> "RunState":
        """The id follows the output, so a run that resumes takes the place of the one before it."""
        host, folder, now = socket.gethostname(), os.path.abspath(order.folder), time.time()
        name = blake2b(os.fsencode(f"{host}:{folder}"), digest_size=4).hexdigest()
        if isinstance(order, ServeConfig):
            return cls(name, pid, host, order.job.model, order.url, None, folder, now, now, serves=True)
        source = order.data.source if isinstance(order.data.source, str) else "rows from Python"
        output = os.path.abspath(order.output) if order.output else None
        return cls(name, pid, host, order.job.model, "stdin" if source == "-" else source, output, folder, now, now)

    @property
    def ended(self) -> bool:
        return self.lost or self.report is not None or self.failure is not None

    @property
    def exit_status(self) -> int:
        if self.report is not None:
            return exit_status_of(self.report)
        return self.failure.exit_status if self.failure else int(self.lost)

    @property
    def phase(self) -> Phase:
        if self.lost:
            return "lost"
        if self.ended:
            return "stopped" if self.exit_status == INTERRUPTED else "failed" if self.failure else "done"
        if self.progress is None:
            return "loading" if self.plan else "waiting" if any(h.warning for h in self.happenings) else "planning"
        if self.progress.scoring:
            return "scoring"
        if self.progress.paused:
            return "paused"
        if not self.progress.workers:
            return "waiting"
        return "loading" if all(worker.state == "loading" for worker in self.progress.workers) else "running"

    @property
    def counts(self) -> tuple[int, int, int] | None:
        """Rows done, in all, and failed."""
        if report := self.report:
            return report["rows"] - report["rows_not_reached"], report["rows"], report["rows_failed"]
        return (self.progress.rows_done, self.progress.rows, self.progress.rows_failed) if self.progress else None

    def uses(self, device: Device) -> bool:
        """Until there is a plan, any device may be the one."""
        pids = {pid for worker in self.progress.workers for pid in worker.pids} if self.progress else ()
        if self.plan is None or self.phase == "waiting" or any(process.pid in pids for process in device.processes):
            return True
        return any(placement.device.uuid == device.uuid for placement in self.plan.placements)

    def after(self, event: object, now: float) -> "RunState":
        return replace(self, updated_at=now, **self._changed_by(event, now))

    def changes_since(self, before: "RunState | None") -> dict[str, Any]:
        """As JSON. Of the lists, only the entries that are new."""
        changes = {}
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if before is None or value is not getattr(before, name):
                changes[name] = encode(self.new_entries(name, before) if name in KEPT else value)
        return changes

    def new_entries(self, name: str, before: "RunState | None") -> list[Any]:
        known = set(map(id, getattr(before, name, ())))
        return [entry for entry in getattr(self, name) if id(entry) not in known]

    def with_changes(self, changes: dict[str, Any]) -> "RunState":
        values = decode_fields(RunState, changes)
        lists = {name: values.pop(name) for name in KEPT if name in values}
        return replace(self, **values, **self._extended(**lists))

    def _changed_by(self, event: object, now: float) -> dict[str, Any]:
        match event:
            case events.Planned(plan):
                return {"plan": plan} | self._extended(happenings=[LogEntry(now, w, True) for w in plan.warnings])
            case events.Notice(text, warning):
                return self._extended(happenings=[LogEntry(now, text, warning)])
            case events.Downloading(done_bytes, total_bytes):
                return {"download": event if done_bytes < total_bytes else None}
            case events.Recovery(_, text) | events.Waiting(text):
                return self._extended(happenings=[LogEntry(now, text, True)])
            case events.Progress():
                shown = [_clipped(row) for row in event.latest]
                loaded = any(worker.state != "loading" for worker in event.workers)
                rates = (*self.rates, round(event.tokens_per_second, 1)) if loaded or self.rates else ()
                return {"progress": replace(event, latest=()), "rates": rates[-KEPT_RATES:]} | self._extended(
                    answers=[row for row in shown if row.error is None],
                    failures=[row for row in shown if row.error is not None],
                )
            case events.Finished(report):
                return {"report": {key: value for key, value in report.items() if key not in ("plan", "recoveries")}}
            case events.Failed():
                return {"failure": event}
        return {}

    def _extended(self, **lists: Any) -> dict[str, Any]:
        return {name: (*getattr(self, name), *new)[-KEPT[name] :] for name, new in lists.items() if new}


def exit_status_of(report: Mapping[str, Any]) -> int:
    return INTERRUPTED if report["rows_not_reached"] else ROWS_FAILED if report["rows_failed"] else 0


def _clipped(row: Answered) -> Answered:
    return replace(row, prompt=_ends(row.prompt), answer=row.answer and _ends(row.answer))


def _ends(text: str) -> str:
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are not shown]\n{text[-half:]}"
