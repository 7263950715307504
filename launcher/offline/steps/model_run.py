"""One model over a whole run: its section of the journal, its precision, and its pool while it is loaded."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from gpuplan.errors import BadInput, DoesNotFit, GpuplanError
from gpuplan.launcher.frontend.deployments import DeploymentSpec, JobModel, PromptSizes
from gpuplan.launcher.frontend.download import fetch_weights, require_packages
from gpuplan.launcher.ipc.events import Notice, Recovery
from gpuplan.launcher.offline.steps.base import ModelThinks, RunContext, ShardsDiffer, StartAgain
from gpuplan.launcher.offline.steps.feeder import Feeder, WarmUp
from gpuplan.launcher.offline.steps.trackers import TaskTracker
from gpuplan.launcher.offline.storage import resume, reuse
from gpuplan.launcher.offline.storage.answer_lengths import remember_lengths
from gpuplan.launcher.offline.storage.resume import RunFingerprint
from gpuplan.launcher.offline.storage.shards import Agreements
from gpuplan.launcher.offline.storage.task_items import TaskItems
from gpuplan.launcher.pool.driver import PoolDriver
from gpuplan.launcher.pool.executor import Launch
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.launcher.pool.placement.placer import with_precision
from gpuplan.planner.backends import VLLM
from gpuplan.planner.model.spec import DType, ModelShape
from gpuplan.planner.plan import NO_OVERRIDES, Plan, RuntimeOverrides, Workload
from gpuplan.units import count

logger = logging.getLogger(__name__)


class ModelRun:
    """Owns the model's pool. All of its answers are made with one commit in one precision, which the journal pins."""

    def __init__(self, context: RunContext, model: JobModel, date: datetime) -> None:
        self.context = context
        self.model = model
        self.answers = context.journal.section("")  # none, until a fingerprint is resumed or pinned
        self._pool: WorkerPool | None = None  # while it is loaded
        self._date = date
        self._note_name = resume.note_name(context.config.job, model.source, model.ordinal)
        self._stored = None if context.config.fresh else resume.pinned(context.journal, self._note_name)
        self._agreed = resume.agreed(context.shard, self._note_name)
        known = self._agreed or self._stored
        self._fingerprint = context.fingerprint_of(model.info.checkpoint, known.fingerprint if known else None)
        self._resumed: RunFingerprint | None = None  # once some of the stored answers are known to apply
        self._overrides = NO_OVERRIDES
        self._launch: Launch | None = None
        self._deployment: DeploymentSpec | None = None
        if self._agreed:
            self._follow(self._agreed)

    def check_ahead(self) -> None:
        """Refuse now what would stop a later step from loading it, and fetch its weights."""
        context, info = self.context, self.model.info
        if self._stored or self._agreed:  # it may have nothing left to do
            return
        least = self.model.deployment(PromptSizes(Workload(1, 1, 1, rows=1)))
        unhurried = replace(least.constraints, finish_within_seconds=None)
        plan = context.executor.preview(replace(least, constraints=unhurried))
        if plan is None:
            return
        if not plan.fits and not context.config.pool_config.wait:
            raise DoesNotFit(plan.refusal)
        require_packages(plan)
        fetch_weights(info.checkpoint, context.emit)

    def resume(self, items: TaskItems, subject: str = "") -> str | None:
        """Close the items that the journal has answered, if those answers still apply. Returns what to say of it."""
        shape = self.model.info.shape
        open_before = items.open_count()
        stored = self._stored if open_before else None
        if stored:
            self._stored = None
            if change := stored.change(self._fingerprint, self.model.constraints, shape):
                return f"The journal's answers{subject} are not reused: {change}."
            self.answers = self.context.journal.section(stored.id)
        if self.answers.name:
            items.close_answered(self.answers.answered)
            reuse.forget_outdated_scores(items, self.answers, self.model.processors)
            reuse.reuse_whole_answers(items, self.answers)
        if not stored:
            return None
        if items.open_count() == open_before:
            return f"The journal's answers{subject} are to other prompts or settings, and are not reused."
        self._resumed = stored
        self._overrides = _overrides_of(stored, shape)
        text = f"Resuming{subject}: {count(sum(items.finished_rows()), 'row')} already answered, in {stored.precision}."
        packs_int8 = stored.method == "int8" and not (shape.stored_quantization or shape.remote_code)
        if packs_int8 and not stored.own_layout and items.open_count():
            text += (
                " Those came from bitsandbytes. The rest come from gpuplan's own int8 layout, and may differ a little."
            )
        return text

    def suits(self, deployment: DeploymentSpec) -> bool:
        """True if it is loaded, with room for this work's longest row."""
        if self._pool is None:
            return False
        plan = self._pool.plan
        has_room = deployment.workload.max_sequence_tokens <= min(r.batch.kv_tokens for r in plan.replicas)
        return has_room and (plan.shape.reads_images or not deployment.shape.reads_images)

    @property
    def plan(self) -> Plan:
        """That of the loaded model."""
        assert self._pool is not None
        return self._pool.plan

    def load(self, deployment: DeploymentSpec, others: Sequence["ModelRun"]) -> None:
        """Plan, pin and start. Of the `others` that are loaded, any that would be in the way is closed first."""
        context = self.context
        self.close()
        deployment = replace(deployment, overrides=self._overrides)
        why = ""
        if self._resumed:
            why = f"The answers so far are in {self._resumed.precision}, so the rest must be; --fresh starts again."
        has_answers = self._resumed is not None or any(run._launch for run in (self, *others))
        with context.control.deferred(False):
            for other in others:
                other._make_way_for(deployment)
            launch = context.executor.prepare(
                deployment, context.config.pool_config.wait or has_answers, context.emit, why
            )
            context.on_launch()
        self._pin(launch.plan)
        self._launch, self._deployment = launch, deployment
        self._pool = launch.start(context.config.pool_config, context.emit)

    def tracker(self, items: TaskItems) -> TaskTracker:
        assert self._pool is not None
        return TaskTracker(items, self._pool, self.model.processors)

    def answer(self, tracker: TaskTracker, stays_loaded: bool) -> None:
        """Answer the tracker's items. If float16 overflows and a wider dtype fits, the job starts again in that."""
        context = self.context
        if self.plan.precision.on_trial or context.shard:
            PoolDriver(tracker.pool, WarmUp(context, tracker)).run()
            fingerprint = self._pin(self.plan)
            if context.shard and tracker.pool.ready:
                self._agree(context.shard, fingerprint)
        context.on_answering()
        plan = self.plan
        # A shard keeps to the others' dtype. Its rows that overflow are left to the run that gathers them.
        may_widen = plan.precision.dtype == "float16" and self.model.constraints.dtype == "auto" and not context.shard
        feeder = Feeder(
            context, tracker, self.answers, self.model, stops_on_overflow=may_widen, is_last=not stays_loaded
        )
        driver = PoolDriver(tracker.pool, feeder)
        keeps_pool = False
        try:
            driver.run()
            if may_widen and feeder.overflowed:
                self._start_again_if_wider_fits()
                feeder.stops_on_overflow = False
                driver.run()
            if feeder.saw_thinking:
                raise ModelThinks(self.model.source.model)
            keeps_pool = stays_loaded and not context.control.stop_requested
        finally:
            with closing(feeder):
                if tracker.pool.plan.backend != plan.backend:
                    self._pin(tracker.pool.plan)
                if not keeps_pool:
                    driver.close()
                    self._pool = None
        remember_lengths(plan.shape.name, tracker.answer_lengths)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def _follow(self, agreed: RunFingerprint) -> None:
        """Keep to what another shard has pinned. Raises `BadInput` if the job or its flags ask for something else."""
        shape = self.model.info.shape
        if change := agreed.change(self._fingerprint, self.model.constraints, shape):
            raise BadInput(f"this shard's answers would not match the others': {change}. Run them all alike.")
        self._stored = agreed if self.context.journal.section(agreed.id).has_answers() else None
        self._resumed = agreed
        self._overrides = _overrides_of(agreed, shape)

    def _agree(self, shards: Agreements, own: RunFingerprint) -> None:
        """Propose what this shard has loaded, before it answers a row."""
        agreed = RunFingerprint(**shards.propose(self._note_name, asdict(own)))
        if (agreed.id, agreed.engine) == (own.id, own.engine):
            return
        if self._agreed is None:
            text = f"Another shard has begun in {agreed.precision}, on the {agreed.engine} path. This one follows."
            self.context.emit(Notice(text))
            raise ShardsDiffer
        raise GpuplanError(
            f"the other shards run in {agreed.precision} on the {agreed.engine} path, and this one cannot. "
            "Run it on a node like theirs, or leave its rows to the run that gathers them."
        )

    def _start_again_if_wider_fits(self) -> None:
        """Raise `StartAgain`, with the narrowest dtype beyond float16 that the devices do and have room for."""
        assert self._launch is not None and self._deployment is not None
        plan = self._launch.plan
        has_bfloat16 = all(placement.device.bfloat16 for placement in plan.placements)
        # bfloat16 would move an encoder's results by more than its trial of float16 allowed.
        wider: tuple[DType, ...] = ("bfloat16", "float32") if has_bfloat16 and plan.shape.generates else ("float32",)
        for dtype in wider:
            overrides = with_precision(NO_OVERRIDES, plan.shape, replace(plan.precision, dtype=dtype))
            if self._launch.plan_instead(replace(self._deployment, overrides=overrides)):
                text = f"The model overflows float16; starting the job again in {dtype}"
                self.context.emit(Recovery("dtype_widened", text))
                self._overrides = overrides
                self._resumed = None
                self.answers = self.context.journal.section("")
                raise StartAgain
        text = "The model overflows float16, and no wider dtype fits: those rows fail."
        self.context.emit(Notice(text, warning=True))

    def _make_way_for(self, deployment: DeploymentSpec) -> None:
        """Close, unless the other model loses no precision beside this one, and less time than a second load takes."""
        if self._pool is None or self._launch is None:
            return
        beside = self.context.executor.preview(deployment)
        alone = self._launch.plan_instead(deployment)
        if beside and beside.fits and alone and beside.precision == alone.precision:
            lost_seconds = beside.seconds - alone.seconds
            if lost_seconds <= self._pool.plan.replicas[0].load_seconds:
                return
        self.close()

    def _pin(self, plan: Plan) -> RunFingerprint:
        """Record what the answers are made with. `--fresh` acts only now, so that a failed start costs no answers."""
        journal, task, checkpoint = self.context.journal, self.model.source, self.model.info.checkpoint
        if self.context.config.fresh and not journal.was_cleared:
            journal.clear()
        named_by_model = checkpoint.adapter if checkpoint.adapter and not task.adapter else checkpoint
        fingerprint = RunFingerprint(
            model=task.model,
            revision=task.revision,
            commit=named_by_model.commit,
            fingerprint=self._fingerprint,
            dtype=plan.precision.dtype,
            quantization=plan.precision.method,
            fp8_activations=plan.precision.fp8_activations,
            own_layout=plan.precision.has_own_layout,
            fp8_cache=plan.precision.fp8_cache,
            engine=plan.backend.name,
        )
        logger.debug("pinned %s", fingerprint)
        resume.pin(journal, self._note_name, fingerprint, self._date)
        reuse.note_how_answers_are_made(journal, self.model.processors)
        journal.set_note(self._plan_note, plan.to_json())
        self.answers = journal.section(fingerprint.id)
        self._overrides = _overrides_of(fingerprint, plan.shape)
        return fingerprint

    @property
    def pinned_keys(self) -> dict[str, str]:
        """The job keys that say how its answers were made. Empty if there are none."""
        if (pinned := self.made_with) is None:
            return {}
        keys = {"dtype": pinned.dtype} | ({"revision": pinned.commit} if pinned.commit else {})
        return (
            keys if self.model.info.shape.stored_quantization else keys | {"quantize": pinned.quantization or "never"}
        )

    @property
    def made_with(self) -> RunFingerprint | None:
        """None if it has no answers."""
        pinned = resume.pinned(self.context.journal, self._note_name)
        return pinned if pinned and pinned.id == self.answers.name else None

    @property
    def journalled_plan(self) -> dict[str, Any] | None:
        """The plan of the last run that loaded it."""
        return self.context.journal.note(self._plan_note)

    @property
    def _plan_note(self) -> str:
        return self._note_name.replace(resume.NOTE, "plan", 1)


def _overrides_of(fingerprint: RunFingerprint, shape: ModelShape) -> RuntimeOverrides:
    return with_precision(RuntimeOverrides(on_vllm=fingerprint.engine == VLLM.name), shape, fingerprint)
