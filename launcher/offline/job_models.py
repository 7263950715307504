"""A job's tasks, grouped by the model that they load."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

from gpuplan.job.answers import stored_extras
from gpuplan.job.spec import Job
from gpuplan.job.task import ModelTask
from gpuplan.launcher.frontend.model_info import Head, ModelInfo, as_its_kind, find_task_model, head_for
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.frontend.workload import beside_a_generator, task_constraints
from gpuplan.launcher.offline import resume
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.plan import Constraints


@dataclass(eq=False)
class JobModel:
    """One load of a model, and the tasks that it serves."""

    info: ModelInfo
    source: ModelTask  # the first of them
    note_name: str  # of its fingerprint in the journal
    constraints: Constraints = field(default_factory=Constraints)
    processors: dict[int, Processor] = field(default_factory=dict)  # by the task's index in the job


def job_models(
    job: Job,
    flags: Constraints,
    date: datetime | None = None,
    pinned_commit: Callable[[ModelTask], str | None] = lambda _: None,
    thinkers: Collection[str] = (),
) -> list[JobModel]:
    """Find each model, settle each task's kind, and check all that needs no weights.

    `thinkers` name the models that have been seen to think, though their files do not say that they do.
    """
    checkpoints: dict[tuple[object, ...], Checkpoint] = {}
    models: dict[tuple[tuple[object, ...], Head], JobModel] = {}
    for index, (name, task) in enumerate(job.named_tasks.items()):
        keys = task.model_keys
        if keys not in checkpoints:
            checkpoints[keys] = find_task_model(task, pinned_commit(task))
        task = as_its_kind(task, checkpoints[keys], name)
        head = head_for(task.kind, checkpoints[keys])
        if (keys, head) not in models:
            note_name = resume.note_name(job, task, ordinal=sum(other == keys for other, _ in models))
            models[keys, head] = JobModel(ModelInfo.with_head(checkpoints[keys], head), task, note_name)
        model = models[keys, head]
        model.info.thinks = task.model in thinkers
        extras = stored_extras(task, job.include)
        model.processors[index] = model.info.processor_for(task, date, extras, job.keys_given_to(name))
    return list(_constrained(job, list(models.values()), flags))


def _constrained(job: Job, models: list[JobModel], flags: Constraints) -> Iterator[JobModel]:
    names = list(job.named_tasks)
    has_generator = not all(model.info.shape.encoder_only for model in models)
    for model in models:
        own_flags = beside_a_generator(flags) if has_generator and model.info.shape.encoder_only else flags
        tasks = {names[index]: processor.task for index, processor in model.processors.items()}
        yield replace(model, constraints=task_constraints(model.source, tasks, own_flags))
