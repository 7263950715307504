"""From a job and its flags to the planner's problems, one for each model. Every command goes this way."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from gpuplan.job.metrics.spec import MetricEncoder
from gpuplan.job.spec.job import Job
from gpuplan.job.spec.task import ModelTask, Task
from gpuplan.launcher.frontend.kinds import as_its_kind, find_task_model, kind_spec, new_processor, stored_extras
from gpuplan.launcher.frontend.model_info import ModelInfo
from gpuplan.launcher.frontend.processor import Processor, ProcessorArgs
from gpuplan.launcher.frontend.sampling_checks import check_sampling, tasks_obstacle
from gpuplan.launcher.request import WholeRequest
from gpuplan.planner.backends import BACKENDS, VLLM
from gpuplan.planner.hardware.packages import has_vllm
from gpuplan.planner.hardware.types import Hardware
from gpuplan.planner.model.files.checkpoint import Checkpoint
from gpuplan.planner.model.spec import ModelShape, Output
from gpuplan.planner.plan import NO_OVERRIDES, Constraints, Plan, RuntimeOverrides, Workload
from gpuplan.planner.planner import make_plan


class PromptSizes(NamedTuple):
    """A model's prompts, as measured on a table or assumed."""

    workload: Workload
    has_images: bool = False
    sample: tuple[WholeRequest, ...] = ()  # for an encoder


@dataclass(frozen=True)
class DeploymentSpec:
    """A model, and all that the planner needs to place it but the machine."""

    checkpoint: Checkpoint
    shape: ModelShape
    workload: Workload
    constraints: Constraints
    overrides: RuntimeOverrides = NO_OVERRIDES
    sample: tuple[WholeRequest, ...] = ()  # some of an encoder's own rows, on which float16 is tried

    def plan_on(self, hardware: Hardware) -> Plan:
        return make_plan(self.shape, hardware, self.workload, self.constraints, self.overrides)

    def covering(self, later: "DeploymentSpec") -> "DeploymentSpec":
        """Enlarge `later`, which includes this work, to hold this one's longest prompt and largest image."""
        own, other = self.workload, later.workload
        workload = replace(
            other,
            longest_prompt_tokens=max(own.longest_prompt_tokens, other.longest_prompt_tokens),
            image_values=max(own.image_values, other.image_values),
            image_bytes=max(own.image_bytes, other.image_bytes),
        )
        return replace(later, workload=workload)


@dataclass(eq=False)
class JobModel:
    """One load of a model, and the tasks that it serves."""

    info: ModelInfo
    source: ModelTask  # the first of them
    ordinal: int = 0  # among the job's loads of this model, each with another head
    constraints: Constraints = field(default_factory=Constraints)
    tasks: dict[int, ProcessorArgs] = field(default_factory=dict)  # by their index in the job

    @cached_property
    def processors(self) -> dict[int, Processor]:
        """Make each task's processor. This loads the tokenizer, which a plan with no table does without."""
        return {index: new_processor(args) for index, args in self.tasks.items()}

    def deployment(self, prompts: PromptSizes) -> DeploymentSpec:
        shape = self.info.shape
        if prompts.has_images and shape.tower:
            shape = shape.with_images()
        return DeploymentSpec(self.info.checkpoint, shape, prompts.workload, self.constraints, sample=prompts.sample)


def job_models(
    job: Job,
    flags: Constraints,
    date: datetime | None = None,
    pinned_commit: Callable[[ModelTask], str | None] = lambda _: None,
    thinkers: Collection[str] = (),
) -> list[JobModel]:
    """Find each model, settle each task's kind, and divide the flags among the models.

    `thinkers` name the models that have been seen to think, though their files do not say that they do.
    """
    checkpoints: dict[tuple[object, ...], Checkpoint] = {}
    models: dict[tuple[tuple[object, ...], Output], JobModel] = {}
    for index, (name, task) in enumerate(job.named_tasks.items()):
        keys = task.model_keys
        if keys not in checkpoints:
            checkpoints[keys] = find_task_model(task, pinned_commit(task))
        task = as_its_kind(task, checkpoints[keys], name)
        output = kind_spec(task.kind).output(checkpoints[keys])
        if (keys, output) not in models:
            ordinal = sum(other == keys for other, _ in models)
            models[keys, output] = JobModel(ModelInfo.read(checkpoints[keys], output), task, ordinal)
        model = models[keys, output]
        model.info.thinks = task.model in thinkers
        extras = stored_extras(task, job.include)
        model.tasks[index] = ProcessorArgs(model.info, task, date, extras, job.keys_given_to(name))

    if "kv_dtype" in job.model_fields_set and (flags.kv_dtype is None or flags.is_configured("kv_dtype")):
        flags = replace(flags.without_default("kv_dtype"), kv_dtype=job.kv_dtype)
    names = list(job.named_tasks)
    has_generator = any(model.info.shape.generates for model in models.values())
    for model in models.values():
        own_flags = _without_layout(flags) if has_generator and not model.info.shape.generates else flags
        tasks = {names[index]: args.task for index, args in model.tasks.items()}
        model.constraints = _constraints(model.source, tasks, own_flags)
    return list(models.values())


def only_model(job: Job, flags: Constraints) -> JobModel:
    """The job's own model, for a command that takes its prompts from elsewhere."""
    (model,) = job_models(job.model_copy(update={"tasks": {}, "metrics": ()}), flags)
    return model


def metric_model(encoder: MetricEncoder, flags: Constraints) -> JobModel:
    """A metric's encoder. It runs unsplit, and in float32 as the metric's reference does."""
    task = ModelTask(model=encoder.model, prompt="{prediction}", pair="{reference}")
    task = task.model_copy(update={"kind": encoder.kind})
    checkpoint = find_task_model(task)
    info = ModelInfo.read(checkpoint, kind_spec(encoder.kind).output(checkpoint), encoder.layer)
    constraints = replace(_without_layout(flags), dtype="float32", quantize="never", pipeline=1, offload=False)
    return JobModel(info, task, constraints=constraints, tasks={0: ProcessorArgs(info, task)})


def share_deadline(
    models: Sequence[JobModel],
    prompts_of: Callable[[JobModel], PromptSizes],
    plan: Callable[[DeploymentSpec], Plan | None],
) -> None:
    """Divide `--finish-within` among the models, by the time that each would take without it."""
    if len(models) < 2 or not (deadline := models[0].constraints.finish_within_seconds):
        return
    seconds = []
    for model in models:
        model.constraints = replace(model.constraints, finish_within_seconds=None)
        unhurried = plan(model.deployment(prompts_of(model)))
        seconds.append(unhurried.seconds if unhurried and unhurried.fits else deadline)
    for model, own in zip(models, seconds, strict=True):
        model.constraints = replace(model.constraints, finish_within_seconds=deadline * own / sum(seconds))


def _constraints(source: ModelTask, tasks: Mapping[str, Task], flags: Constraints) -> Constraints:
    """A flag overrules the job file, and that a config file. Raises `BadInput` if `--engine` cannot run the tasks."""
    if flags.is_configured("dtype") and ("dtype" in source.model_fields_set or source.dtype != "auto"):
        flags = replace(flags.without_default("dtype"), dtype=None)
    if flags.is_configured("quantize") and ("quantize" in source.model_fields_set or source.quantize != "auto"):
        flags = replace(flags.without_default("quantize"), quantize=None)
    if flags.engine != "auto":
        check_sampling(tasks, BACKENDS[flags.engine])
    suits_vllm = not tasks_obstacle(tasks, VLLM)
    return replace(
        flags,
        dtype=flags.dtype or source.dtype,
        quantize=flags.quantize or source.quantize,
        quantizes_unasked=not any(kind_spec(task.kind).is_pooling for task in tasks.values()),
        suits_vllm=suits_vllm,
        may_take_vllm=suits_vllm and has_vllm() and not any(map(_relies_on_own_sampler, tasks.values())),
    )


def _relies_on_own_sampler(task: Task) -> bool:
    """True if it has a seed, whose samples vLLM would not repeat, or rows with settings that vLLM may refuse."""
    return (task.temperature > 0 and task.seed is not None) or task.reads_a_batch_file


def _without_layout(flags: Constraints) -> Constraints:
    """Drop the layout flags. In a job with several models, they are meant for the one that generates."""
    return replace(flags, replicas=None, pipeline=None, tensor=None, engine="auto")
