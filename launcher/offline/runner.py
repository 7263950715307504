"""One job over one table: read, plan, answer, write."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from gpuplan.errors import GpuplanError
from gpuplan.job.outputs import Outputs
from gpuplan.job.table import write_table
from gpuplan.launcher.frontend.processor import ModelInfo, RequestProcessor
from gpuplan.launcher.frontend.workload import assumed_workload, job_constraints
from gpuplan.launcher.ipc.commands import RunConfig
from gpuplan.launcher.ipc.events import Emit, Event, Finished, Notice, Recovery
from gpuplan.launcher.offline import resume
from gpuplan.launcher.offline.feeder import Answering
from gpuplan.launcher.offline.journal import Journal
from gpuplan.launcher.offline.metrics import Scoring
from gpuplan.launcher.offline.output_rows import OutputRows, Tally
from gpuplan.launcher.offline.report import row_figures, work_figures, write_report
from gpuplan.launcher.offline.resume import RunFingerprint
from gpuplan.launcher.offline.row_store import RowStore
from gpuplan.launcher.offline.workload import measure_workload
from gpuplan.launcher.pool.executor import DeploymentSpec, Executor, Launch, WorkerPool
from gpuplan.launcher.pool.placement import pinned_to
from gpuplan.launcher.run_dir import RunDir
from gpuplan.launcher.signals import RunControl, Stopped
from gpuplan.planner.plan import Plan
from gpuplan.units import count


class OfflineRunner:
    def __init__(
        self,
        order: RunConfig,
        row_store: RowStore,
        folder: RunDir,
        site: Executor,
        control: RunControl,
        emit: Emit,
        launched: Callable[[], None] = lambda: None,
    ) -> None:
        """`launched` is called once no bad input or refusal is left to tell of."""
        self.order, self.row_store, self.folder = order, row_store, folder
        self.site, self.control, self._emit, self.launched = site, control, emit, launched
        self.constraints = job_constraints(order.job, order.constraints)
        self.recoveries: list[Recovery] = []
        self.rows_resumed = 0
        self.answering: Answering | None = None
        self.pool: WorkerPool | None = None
        if order.output and not order.overwrite:
            folder.check_replaceable(order.output)
        self.journal = Journal(folder.journal)
        if self.journal.repair:
            self.emit(Recovery("journal_repaired", self.journal.repair))
        self.pinned = None if order.fresh else resume.pinned(self.journal)
        self.processors: list[RequestProcessor] = []
        if row_store.tasks:
            self.model = ModelInfo.of(order.job, self.pinned.commit_for(order.job) if self.pinned else None)
            self.processors = [self.model.processor(task) for task in row_store.tasks]
            row_store.outputs = Outputs(
                order.job, row_store.columns, thinks=self.processors[0].prompter.form.thinking is not None
            )
        self.results = OutputRows(row_store, self.journal, self.processors)
        self.scoring = Scoring(order.job, self.emit)
        for note in (
            *row_store.notes,
            *row_store.outputs.notes,
            *(n for processor in self.processors for n in processor.prompter.notes),
        ):
            self.emit(Notice(note))

    def emit(self, event: Event) -> None:
        if isinstance(event, Recovery):
            self.recoveries.append(event)
        self._emit(event)

    def run(self) -> Finished:
        if self.processors:
            self._resume()
        elif self.order.fresh:
            self.journal.clear()
        with self.control.deferred():
            try:
                while self.row_store.open_count() and self._attempt():
                    pass
                self.launched()
                self.scoring.run(self.results, self.constraints, self.site, self.order.pool_config, self.control)
            except Stopped:
                if self.answering is None and self.row_store.open_count():
                    raise
            except GpuplanError as error:
                if self.answering is None or not self.answering.prompt_tokens:
                    raise
                raise self._after_failure(error) from error
            return self._finish()

    def _resume(self) -> None:
        stored_quantized = self.model.shape.stored_quantization is not None
        if self.pinned and (
            change := self.pinned.change(self.model.checkpoint.fingerprint(), self.constraints, stored_quantized)
        ):
            self.emit(Notice(f"The journal's answers are not reused: {change}."))
            self.pinned = None
        if self.pinned:
            self.journal.experiment = self.pinned.id
            questions = self.row_store.open_count()
            self.rows_resumed = self.row_store.close_answered(self.journal.answered)
            if self.row_store.open_count() < questions:
                self.emit(
                    Notice(f"Resuming: {count(self.rows_resumed, 'row')} already answered, in {self.pinned.precision}.")
                )
            else:
                self.emit(Notice("The journal's answers are to other prompts or settings, and are not reused."))
                self.pinned = None

    def _attempt(self) -> bool:
        """True if the job must start again in a wider dtype."""
        with self.control.deferred(False):
            launch = self._plan()
        self._pin(plan := launch.plan)
        self.answering = answering = Answering(
            self.row_store,
            self.journal,
            self.processors,
            resume.run_seed(self.journal),
            plan.precision.dtype,
            self.emit,
        )
        self.pool = pool = launch.start(self.order.pool_config, self.emit)
        may_widen = plan.precision.dtype == "float16" and self.constraints.dtype == "auto"
        try:
            while answering.left and not self.control.asked:
                pool.paused = self.control.paused
                answering.turn(pool)
                if answering.not_finite and may_widen:
                    may_widen = False
                    if self._widen(launch):
                        return True
        finally:
            answering.take(pool.close())
            answering.save()
        return False

    def _plan(self) -> Launch:
        shape, constraints, why = self.model.shape, self.constraints, ""
        if self.pinned:
            constraints = pinned_to(constraints, shape, self.pinned.dtype, self.pinned.quantization)
            why = f"The answers so far are in {self.pinned.precision}, so the rest must be; --fresh starts again."
        workload = measure_workload(self.row_store, self.processors) or assumed_workload(
            shape, 1, 1, self.row_store.open_count()
        )
        wait = self.order.pool_config.wait or self.pinned is not None
        launch = self.site.prepare(
            DeploymentSpec(self.model.checkpoint, shape, workload, constraints), wait, self.emit, why
        )
        self.launched()
        return launch

    def _pin(self, plan: Plan) -> None:
        """--fresh takes effect only now, so that a start that fails has cost no answers."""
        if self.order.fresh and self.answering is None:
            self.journal.clear()
        job, checkpoint = self.order.job, self.model.checkpoint
        named = checkpoint.adapter if checkpoint.adapter and not job.adapter else checkpoint  # by `model`
        made_with = (named.commit, checkpoint.fingerprint(), plan.precision.dtype, plan.precision.method)
        resume.pin(self.journal, RunFingerprint(job.model, job.revision, *made_with))
        self.journal.set_note("plan", plan.to_json())
        self.rows_resumed = self.row_store.close_answered(self.journal.answered)

    def _widen(self, launch: Launch) -> bool:
        plan = launch.plan
        native = all(placement.device.bfloat16 for placement in plan.placements)
        for dtype in ("bfloat16", "float32") if native else ("float32",):
            constraints = pinned_to(self.constraints, plan.shape, dtype, plan.precision.method)
            if launch.would_fit(constraints):
                self.emit(Recovery("dtype_widened", f"The model overflows float16; starting the job again in {dtype}"))
                self.constraints, self.pinned = constraints, None
                self.row_store.close_answered(lambda _: False)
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
        order, outputs, tally = self.order, self.row_store.outputs, Tally()
        rows: Any = self.results.rows(tally)
        if order.return_rows or not order.output:
            rows = list(rows)
        if order.output:
            with self.folder.writing(order.output):
                columns = (*outputs.kept_names, *outputs.names)
                notes = write_table(order.output, columns, rows, self.row_store.style, outputs.generated)
            for note in notes:
                self.emit(Notice(note, warning=True))
        report: Any = {
            **row_figures(self.row_store, tally, self.rows_resumed),
            **work_figures(self.answering, self.pool),
            "output": order.output and str(order.output),
            "recoveries": [asdict(recovery) for recovery in self.recoveries],
            "plan": self.pool.plan.to_json() if self.pool else self.journal.note("plan"),
            "bertscore_plan": self.scoring.plan and self.scoring.plan.to_json(),
        }
        if order.report:
            write_report(order.report, report)
        return Finished(report, outputs.kept_names, outputs.names, rows if order.return_rows else [])
