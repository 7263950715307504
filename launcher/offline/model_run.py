"""One model over a whole run: its section of the journal, its precision, and its pool while it is loaded."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from gpuplan.errors import DoesNotFit
from gpuplan.launcher.frontend.download import fetch_weights, require_packages
from gpuplan.launcher.ipc.events import Planned
from gpuplan.launcher.offline import resume, reuse
from gpuplan.launcher.offline.job_models import JobModel
from gpuplan.launcher.offline.resume import RunFingerprint
from gpuplan.launcher.offline.steps import RunContext
from gpuplan.launcher.offline.work_items import WorkItems
from gpuplan.launcher.pool.executor import DeploymentSpec, Launch
from gpuplan.launcher.pool.interface import WorkerPool
from gpuplan.launcher.pool.placement import with_precision
from gpuplan.planner.plan import NO_OVERRIDES, Plan, RuntimeOverrides, Workload
from gpuplan.units import count

logger = logging.getLogger(__name__)


class ModelRun:
    """All of a model's answers are made with one commit in one precision, which the journal pins."""

    def __init__(self, context: RunContext, model: JobModel, date: datetime) -> None:
        self.context = context
        self.model = model
        self.answers = context.journal.section("")  # none, until a fingerprint is resumed or pinned
        self.pool: WorkerPool | None = None  # while it is loaded
        self._date = date
        self._stored = None if context.config.fresh else resume.pinned(context.journal, model.note_name)
        self._fingerprint = context.fingerprint_of(
            model.info.checkpoint, self._stored.fingerprint if self._stored else None
        )
        self._resumed: RunFingerprint | None = None  # once some of the stored answers are known to apply
        self._overrides = NO_OVERRIDES
        self._launch: Launch | None = None
        self._deployment: DeploymentSpec | None = None

    def check_ahead(self) -> None:
        """Refuse now what would stop a later step from loading it, and fetch its weights."""
        context, info = self.context, self.model.info
        if self._stored:  # it may have nothing left to do
            return
        constraints = replace(self.model.constraints, finish_within_seconds=None)
        plan = context.executor.preview(
            DeploymentSpec(info.checkpoint, info.shape, Workload(1, 1, 1, rows=1), constraints)
        )
        if plan is None:
            return
        if not plan.fits and not context.config.pool_config.wait:
            raise DoesNotFit(plan.refusal)
        require_packages(plan)
        fetch_weights(info.checkpoint, context.emit)

    def resume(self, items: WorkItems, subject: str = "") -> str | None:
        """Close the items that the journal has answered, if those answers still apply. Returns what to say of it."""
        open_before = items.open_count()
        stored = self._stored if open_before else None
        if stored:
            self._stored = None
            stored_quantized = self.model.info.shape.stored_quantization is not None
            if change := stored.change(self._fingerprint, self.model.constraints, stored_quantized):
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
        self._overrides = with_precision(NO_OVERRIDES, self.model.info.shape, stored.dtype, stored.quantization)
        return f"Resuming{subject}: {count(sum(items.finished_rows()), 'row')} already answered, in {stored.precision}."

    def suits(self, deployment: DeploymentSpec) -> bool:
        """True if it is loaded, with room for this work's longest row."""
        if self.pool is None:
            return False
        plan = self.pool.plan
        has_room = deployment.workload.max_sequence_tokens <= min(r.batch.kv_tokens for r in plan.replicas)
        return has_room and (plan.shape.reads_images or not deployment.shape.reads_images)

    def show_plan(self) -> None:
        assert self.pool is not None
        self.context.emit(Planned(self.pool.plan))

    def load(self, deployment: DeploymentSpec, others: Sequence["ModelRun"]) -> WorkerPool:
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
        self.pool = launch.start(context.config.pool_config, context.emit)
        return self.pool

    def close(self) -> None:
        if self.pool:
            self.pool.close()
            self.pool = None

    def wider_precision(self) -> RuntimeOverrides | None:
        """The narrowest dtype beyond float16 that the devices do natively and have room for."""
        assert self._launch is not None and self._deployment is not None
        plan = self._launch.plan
        has_bfloat16 = all(placement.device.bfloat16 for placement in plan.placements)
        for dtype in ("bfloat16", "float32") if has_bfloat16 else ("float32",):
            overrides = with_precision(NO_OVERRIDES, plan.shape, dtype, plan.precision.method)
            if self._launch.plan_instead(replace(self._deployment, overrides=overrides)):
                return overrides
        return None

    def start_again(self, wider: RuntimeOverrides) -> None:
        self._overrides = wider
        self._resumed = None
        self.answers = self.context.journal.section("")

    def _make_way_for(self, deployment: DeploymentSpec) -> None:
        """Close, unless the other model loses no precision beside this one, and less time than a second load takes."""
        if self.pool is None or self._launch is None:
            return
        beside = self.context.executor.preview(deployment)
        alone = self._launch.plan_instead(deployment)
        if beside and beside.fits and alone and beside.precision == alone.precision:
            lost_seconds = beside.seconds - alone.seconds
            if lost_seconds <= self.pool.plan.replicas[0].load_seconds:
                return
        self.close()

    def _pin(self, plan: Plan) -> None:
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
        )
        logger.debug("pinned %s", fingerprint)
        resume.pin(journal, self.model.note_name, fingerprint, self._date)
        reuse.note_how_answers_are_made(journal, self.model.processors)
        journal.set_note(self._plan_note, plan.to_json())
        self.answers = journal.section(fingerprint.id)
        self._overrides = with_precision(NO_OVERRIDES, plan.shape, fingerprint.dtype, fingerprint.quantization)

    @property
    def pinned_keys(self) -> dict[str, str]:
        """The job keys that say how its answers were made. Empty if there are none."""
        pinned = resume.pinned(self.context.journal, self.model.note_name)
        if pinned is None or pinned.id != self.answers.name:
            return {}
        keys = {"dtype": pinned.dtype} | ({"revision": pinned.commit} if pinned.commit else {})
        return (
            keys if self.model.info.shape.stored_quantization else keys | {"quantize": pinned.quantization or "never"}
        )

    @property
    def journalled_plan(self) -> dict[str, Any] | None:
        """The plan of the last run that loaded it."""
        return self.context.journal.note(self._plan_note)

    @property
    def _plan_note(self) -> str:
        return self.model.note_name.replace(resume.NOTE, "plan", 1)
