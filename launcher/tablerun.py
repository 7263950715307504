"""One job over one table: read, plan, answer, write."""

import json
import os
from dataclasses import asdict
from typing import Any

from gpuplan.errors import BadInput, GpuplanError
from gpuplan.job.outputs import Outputs
from gpuplan.job.table import check_output, write_table
from gpuplan.launcher import experiment
from gpuplan.launcher.answering import Answering
from gpuplan.launcher.download import fetch_weights, require_packages
from gpuplan.launcher.events import Detached, Emit, Event, Finished, Notice, Planned, Recovery
from gpuplan.launcher.experiment import Experiment
from gpuplan.launcher.journal import Journal
from gpuplan.launcher.model import Asker, Model
from gpuplan.launcher.orders import RunOrder
from gpuplan.launcher.placer import Look, Placer, method_of, pinned_to
from gpuplan.launcher.pool import Pool
from gpuplan.launcher.results import Results, Tally
from gpuplan.launcher.runfolder import RunFolder
from gpuplan.launcher.scoring import Scoring
from gpuplan.launcher.spool import Spool
from gpuplan.launcher.stopping import Stopped, Stopping
from gpuplan.launcher.workload import assumed_workload, job_limits, measure_workload
from gpuplan.planner.decide import decide
from gpuplan.planner.plan import Plan
from gpuplan.units import count


def check_paths(order: RunOrder) -> None:
    """Before any work, and before the run folder is made."""
    source = order.data.source
    if order.output:
        check_output(order.output)
    for path, what in ((order.output, "output"), (order.report, "report")):
        if path and isinstance(source, str) and path.exists() and os.path.exists(source) and path.samefile(source):
            raise BadInput(f"the {what} would overwrite the input, {source}. Give it another name.")
    if report := order.report:
        if not os.access(report.parent, os.W_OK) or report.is_dir():
            raise BadInput(f"cannot write the report {report}. Choose a file in a folder that you may write in.")
        if order.output and report.resolve() == order.output.resolve():
            raise BadInput("the report and the output are the same file. Give one another name.")
        if report.is_file() and report.stat().st_size and not order.overwrite:
            with report.open("rb") as file:
                if b'"rows"' not in file.read(64):
                    raise BadInput(
                        f"{report} exists, and is not a gpuplan report. Choose another name, or pass --overwrite."
                    )


class TableRun:
    def __init__(
        self, order: RunOrder, spool: Spool, folder: RunFolder, look: Look, stopping: Stopping, emit: Emit
    ) -> None:
        self.order, self.spool, self.folder, self.look, self.stopping, self._emit = (
            order,
            spool,
            folder,
            look,
            stopping,
            emit,
        )
        self.limits = job_limits(order.job, order.limits)
        self.recoveries: list[Recovery] = []
        self.rows_resumed = 0
        self.answering: Answering | None = None
        self.pool: Pool | None = None
        if order.output and not order.overwrite:
            folder.check_replaceable(order.output)
        self.journal = Journal(folder.journal)
        if self.journal.repair:
            self.emit(Recovery("journal_repaired", self.journal.repair))
        self.pinned = None if order.fresh else experiment.pinned(self.journal)
        self.askers: list[Asker] = []
        if spool.tasks:
            self.model = Model.of(order.job, self.pinned.commit_for(order.job) if self.pinned else None)
            self.askers = [self.model.asker(task) for task in spool.tasks]
            spool.outputs = Outputs(order.job, spool.columns, thinks=self.askers[0].prompter.form.thinking is not None)
        self.results = Results(spool, self.journal, self.askers)
        self.scoring = Scoring(order.job, self.emit)
        for note in (
            *spool.notes,
            *spool.outputs.notes,
            *(n for asker in self.askers for n in asker.prompter.notes),
        ):
            self.emit(Notice(note))

    def emit(self, event: Event) -> None:
        if isinstance(event, Recovery):
            self.recoveries.append(event)
        self._emit(event)

    def run(self) -> Finished:
        if self.askers:
            self._resume()
        elif self.order.fresh:
            self.journal.clear()
        with self.stopping.deferred():
            try:
                while self.spool.open_count() and self._attempt():
                    pass
                self._detach()
                self.scoring.run(self.results, self.limits, self.look, self.order.conduct, self.stopping)
            except Stopped:
                if self.answering is None and self.spool.open_count():
                    raise
            except GpuplanError as error:
                if self.answering is None or not self.answering.prompt_tokens:
                    raise
                raise self._after_failure(error) from error
            return self._finish()

    def _resume(self) -> None:
        stored_quantized = self.model.shape.stored_quantization is not None
        if self.pinned and (
            change := self.pinned.change(self.model.checkpoint.fingerprint(), self.limits, stored_quantized)
        ):
            self.emit(Notice(f"The journal's answers are not reused: {change}."))
            self.pinned = None
        if self.pinned:
            self.journal.experiment = self.pinned.id
            self.rows_resumed = self.spool.close_answered(self.journal.answered)
            if self.rows_resumed:
                self.emit(
                    Notice(f"Resuming: {count(self.rows_resumed, 'row')} already answered, in {self.pinned.precision}.")
                )
            else:
                self.emit(Notice("The journal's answers are to other prompts or settings, and are not reused."))
                self.pinned = None

    def _attempt(self) -> bool:
        """True if the job must start again in a wider dtype."""
        with self.stopping.deferred(False):
            placer, plan = self._plan()
        self._pin(plan)
        self.answering = answering = Answering(
            self.spool, self.journal, self.askers, experiment.run_seed(self.journal), plan.precision.dtype, self.emit
        )
        self.pool = pool = Pool(self.model.checkpoint, plan, placer, self.order.conduct, self.emit)
        may_widen = plan.precision.dtype == "float16" and self.limits.dtype == "auto"
        try:
            while answering.left and not self.stopping.asked:
                pool.paused = self.stopping.paused
                answering.turn(pool)
                if answering.not_finite and may_widen:
                    may_widen = False
                    if self._widen(plan):
                        return True
        finally:
            answering.take(pool.close())
            answering.save()
        return False

    def _plan(self) -> tuple[Placer, Plan]:
        shape, limits, why = self.model.shape, self.limits, ""
        if self.pinned:
            limits = pinned_to(limits, shape, self.pinned.dtype, self.pinned.quantization)
            why = f"The answers so far are in {self.pinned.precision}, so the rest must be; --fresh starts again."
        workload = measure_workload(self.spool, self.askers) or assumed_workload(shape, 1, 1, self.spool.open_count())
        self.hardware = self.look()
        for note in self.hardware.notes:
            self.emit(Notice(note))
        placer = Placer(shape, workload, limits, self.look, self.emit)
        wait = self.order.conduct.wait or self.pinned is not None
        if self.order.conduct.wait:
            self._detach()
        try:
            plan = placer.first(wait, why)
            require_packages(plan.precision)
            self.emit(Planned(plan))
            if fetch_weights(self.model.checkpoint, self.emit):  # memory may have changed meanwhile
                before, plan = plan, placer.first(wait=True)
                if (plan.layout, plan.batch) != (before.layout, before.batch):
                    self.emit(Planned(plan))
        except BaseException:
            placer.claims.release()
            raise
        self._detach()
        return placer, plan

    def _detach(self) -> None:
        if self.order.detach:
            self.emit(Detached(os.getpid(), str(self.folder.log)))

    def _pin(self, plan: Plan) -> None:
        """--fresh takes effect only now, so that a start that fails has cost no answers."""
        if self.order.fresh and self.answering is None:
            self.journal.clear()
        job, checkpoint = self.order.job, self.model.checkpoint
        made_with = (
            checkpoint.commit,
            checkpoint.fingerprint(),
            plan.precision.dtype,
            method_of(plan.precision),
        )
        experiment.pin(self.journal, Experiment(job.model, job.revision, *made_with))
        self.journal.set_note("plan", plan.to_json())
        self.rows_resumed = self.spool.close_answered(self.journal.answered)

    def _widen(self, plan: Plan) -> bool:
        native = all(placement.device.bfloat16 for placement in plan.placements)
        for dtype in ("bfloat16", "float32") if native else ("float32",):
            limits = pinned_to(self.limits, plan.shape, dtype, method_of(plan.precision))
            if decide(plan.shape, self.hardware, plan.workload, limits).fits:
                self.emit(Recovery("dtype_widened", f"The model overflows float16; starting the job again in {dtype}"))
                self.limits, self.pinned = limits, None
                self.spool.close_answered(lambda _: False)
                return True
        self.emit(Notice("The model overflows float16, and no wider dtype fits: those rows fail.", warning=True))
        return False

    def _after_failure(self, error: GpuplanError) -> GpuplanError:
        try:
            self._finish()
        except GpuplanError:
            return error
        kept = f"The rows done so far are in {self.order.output}. " if self.order.output else ""
        return type(error)(f"{error}\n  {kept}The same command resumes.")

    def _finish(self) -> Finished:
        order, outputs, tally = self.order, self.spool.outputs, Tally()
        rows: Any = self.results.rows(tally)
        if order.return_rows or not order.output:
            rows = list(rows)
        if order.output:
            with self.folder.writing(order.output):
                columns = (*outputs.kept_names, *outputs.names)
                notes = write_table(order.output, columns, rows, self.spool.style, outputs.generated)
            for note in notes:
                self.emit(Notice(note, warning=True))
        report = self._report(tally)
        if order.report:
            try:
                order.report.write_text(json.dumps(report, indent=2) + "\n")
            except OSError as error:
                raise GpuplanError(
                    f"cannot write the report {order.report}: {error.strerror}. The output is written."
                ) from None
        return Finished(report, outputs.kept_names, outputs.names, rows if order.return_rows else [])

    def _report(self, tally: Tally) -> dict[str, Any]:
        done = self.answering
        ready_at = done and (done.ready_at or done.ended_at)
        return {
            "rows": self.spool.n_rows,
            **{f"rows_{name}": tally.rows[name] for name in ("failed", "not_reached", "empty", "cut_off", "truncated")},
            "rows_resumed": self.rows_resumed,
            "rows_with_empty_cells": self.spool.rows_with_empty_cells,
            "errors": tally.errors,
            "scores": {name: summary.to_json() for name, summary in tally.scores.items()},
            "output": self.order.output and str(self.order.output),
            "prompt_tokens": done.prompt_tokens if done else 0,
            "new_tokens": done.new_tokens if done else 0,
            "load_seconds": ready_at - done.started_at if done and ready_at else 0.0,
            "generate_seconds": max(0.0, done.ended_at - ready_at) if done and ready_at else 0.0,
            "recoveries": [asdict(recovery) for recovery in self.recoveries],
            "devices": [
                {
                    "index": p.device.index,
                    "predicted_peak_bytes": p.footprint.peak_bytes,
                    "measured_peak_bytes": peak,
                }
                for p, peak in sorted(
                    self.pool.peaks.values() if self.pool else (), key=lambda entry: entry[0].device.index
                )
            ],
            "plan": self.pool.plan.to_json() if self.pool else self.journal.note("plan"),
            "bertscore_plan": self.scoring.plan and self.scoring.plan.to_json(),
        }
