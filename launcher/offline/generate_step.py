"""The step that answers a job's prompts with its model."""

import logging
from dataclasses import replace
from datetime import date, datetime

from gpuplan.job.outputs import Answer
from gpuplan.launcher.frontend.processor import ModelInfo
from gpuplan.launcher.frontend.workload import assumed_workload
from gpuplan.launcher.ipc.events import Notice, Recovery
from gpuplan.launcher.ipc.report import Report
from gpuplan.launcher.offline import resume
from gpuplan.launcher.offline.answer_lengths import remember_lengths
from gpuplan.launcher.offline.column_order import column_order_advice
from gpuplan.launcher.offline.feeder import Feeder
from gpuplan.launcher.offline.report import device_peaks
from gpuplan.launcher.offline.resume import RunFingerprint
from gpuplan.launcher.offline.steps import JobStep, RunContext
from gpuplan.launcher.offline.workload import measure_workload
from gpuplan.launcher.pool.driver import PoolDriver
from gpuplan.launcher.pool.executor import DeploymentSpec, Launch
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.launcher.pool.placement import with_precision
from gpuplan.planner.plan import NO_OVERRIDES, Plan, RuntimeOverrides
from gpuplan.units import count

logger = logging.getLogger(__name__)


class GenerateStep(JobStep):
    """Resumes from the journal, plans, and drives a pool until every open work item has an answer.

    All of a run's answers are made with one model in one precision, which the journal pins.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context
        job = context.config.job
        self._resumed = None if context.config.fresh else resume.pinned(context.journal)
        self.model = ModelInfo.of(job, self._resumed.commit_for(job) if self._resumed else None)
        self._date = (resume.pinned_date(context.journal) if self._resumed else None) or datetime.now()
        self.processors = [self.model.processor(task, self._date) for task in context.row_store.tasks]
        self._fingerprint = self.model.checkpoint.fingerprint(self._resumed.fingerprint if self._resumed else None)
        self._answers = context.journal.section("")  # none, until a fingerprint is resumed or pinned
        self._overrides = NO_OVERRIDES
        self._rows_resumed = 0
        self._feeder: Feeder | None = None
        self._pool: WorkerPool | None = None

    @property
    def thinks(self) -> bool:
        """True if the model reasons before it answers, so that the output has a column for that."""
        return self.processors[0].prompter.form.thinking is not None

    @property
    def waiting_to_begin(self) -> bool:
        return self._feeder is None and self.context.row_store.open_count() > 0

    @property
    def has_new_answers(self) -> bool:
        return self._feeder is not None and self._feeder.prompt_tokens > 0

    def answer(self, key: bytes) -> Answer | None:
        """The journalled answer to a work item."""
        return self._answers.answer(key)

    def run(self) -> None:
        with self.context.control.deferred(False):
            self._resume()
        if self._date.date() != date.today() and "strftime_now" in str(self.model.tokenizer.chat_template):
            text = f"The chat template's date stays {self._date.date()} for this output; --fresh starts again."
            self.context.emit(Notice(text))
        while self.context.row_store.open_count():
            with self.context.control.deferred(False):
                deployment, launch = self._plan()
            self._pin(launch.plan)
            if self._feeder is None and launch.plan.backend.prefix_caching:
                for advice in column_order_advice(self.context.row_store):
                    self.context.emit(Notice(advice))
            wider = self._answer_rows(deployment, launch)
            if wider is None:
                return
            self._start_again(wider)

    def add_to_report(self, report: Report) -> None:
        report["rows_resumed"] = self._rows_resumed
        feeder, pool = self._feeder, self._pool
        if feeder is None or pool is None:
            return
        report["prompt_tokens"] = feeder.prompt_tokens
        report["computed_prompt_tokens"] = feeder.computed_prompt_tokens
        report["new_tokens"] = feeder.new_tokens
        report["load_seconds"] = feeder.load_seconds
        report["generate_seconds"] = feeder.generate_seconds
        report["devices"] = device_peaks(pool)
        report["plan"] = pool.plan.to_json()

    def _resume(self) -> None:
        """Close the work items that the journal has answered, if those answers still apply."""
        resumed, context = self._resumed, self.context
        if resumed is None:
            return
        self._resumed = None
        stored_quantized = self.model.shape.stored_quantization is not None
        if change := resumed.change(self._fingerprint, context.constraints, stored_quantized):
            context.emit(Notice(f"The journal's answers are not reused: {change}."))
            return
        open_before = context.row_store.open_count()
        self._use_answers_of(resumed)
        if context.row_store.open_count() == open_before:
            context.emit(Notice("The journal's answers are to other prompts or settings, and are not reused."))
            return
        context.emit(Notice(f"Resuming: {count(self._rows_resumed, 'row')} already answered, in {resumed.precision}."))
        self._resumed = resumed
        self._overrides = with_precision(NO_OVERRIDES, self.model.shape, resumed.dtype, resumed.quantization)

    def _use_answers_of(self, fingerprint: RunFingerprint) -> None:
        if fingerprint.id != self._answers.name:
            self._answers = self.context.journal.section(fingerprint.id)
            self._rows_resumed = self.context.row_store.close_answered(self._answers.answered)

    def _plan(self) -> tuple[DeploymentSpec, Launch]:
        context, shape = self.context, self.model.shape
        workload = measure_workload(context.row_store, shape.name, self.processors, context.emit)
        if workload is None:  # every sampled prompt will fail, but others may not
            workload = assumed_workload(shape, 1, 1, context.row_store.count_to_run())
        deployment = DeploymentSpec(self.model.checkpoint, shape, workload, context.constraints, self._overrides)
        why = ""
        if self._resumed:
            why = f"The answers so far are in {self._resumed.precision}, so the rest must be; --fresh starts again."
        wait = context.config.pool_config.wait or self._resumed is not None
        launch = context.executor.prepare(deployment, wait, context.emit, why)
        context.on_launch()
        return deployment, launch

    def _pin(self, plan: Plan) -> None:
        """Record what the answers are made with. `--fresh` acts only now, so that a failed start costs no answers."""
        journal, job, checkpoint = self.context.journal, self.context.config.job, self.model.checkpoint
        if self.context.config.fresh and self._feeder is None:
            journal.clear()
        named_by_model = checkpoint.adapter if checkpoint.adapter and not job.adapter else checkpoint
        fingerprint = RunFingerprint(
            model=job.model,
            revision=job.revision,
            commit=named_by_model.commit,
            fingerprint=self._fingerprint,
            dtype=plan.precision.dtype,
            quantization=plan.precision.method,
        )
        logger.debug("pinned %s", fingerprint)
        resume.pin(journal, fingerprint, self._date)
        journal.set_note("plan", plan.to_json())
        self._use_answers_of(fingerprint)

    def _answer_rows(self, deployment: DeploymentSpec, launch: Launch) -> RuntimeOverrides | None:
        """Drive a pool to the end; or until float16 overflows and a wider dtype fits, which is then returned."""
        context = self.context
        dtype = launch.plan.precision.dtype
        self._feeder = feeder = Feeder(context, self._answers, self.processors, launch.plan)
        feeder.stops_on_overflow = dtype == "float16" and context.constraints.dtype == "auto"
        self._pool = launch.start(context.config.pool_config, context.emit)
        driver = PoolDriver(self._pool, feeder)
        try:
            driver.run()
            if feeder.stops_on_overflow and feeder.overflowed:
                if wider := self._wider(deployment, launch):
                    return wider
                text = "The model overflows float16, and no wider dtype fits: those rows fail."
                context.emit(Notice(text, warning=True))
                feeder.stops_on_overflow = False
                driver.run()
        finally:
            driver.close()
            feeder.save()
        remember_lengths(deployment.shape.name, self.processors, feeder.answer_lengths)
        return None

    def _wider(self, deployment: DeploymentSpec, launch: Launch) -> RuntimeOverrides | None:
        """The narrowest dtype beyond float16 that the devices do natively and have room for."""
        plan = launch.plan
        has_bfloat16 = all(placement.device.bfloat16 for placement in plan.placements)
        for dtype in ("bfloat16", "float32") if has_bfloat16 else ("float32",):
            overrides = with_precision(NO_OVERRIDES, plan.shape, dtype, plan.precision.method)
            if launch.would_fit(replace(deployment, overrides=overrides)):
                return overrides
        return None

    def _start_again(self, wider: RuntimeOverrides) -> None:
        text = f"The model overflows float16; starting the job again in {wider.dtype}"
        self.context.emit(Recovery("dtype_widened", text))
        self._overrides = wider
        self._resumed = None
        self.context.row_store.reopen_all()
