"""What the planner is told of a job that has no table to measure."""

from collections.abc import Mapping
from dataclasses import replace

from gpuplan.job.spec import Job
from gpuplan.job.task import POOLING_KINDS, ModelTask, Task
from gpuplan.job.vision import PromptImages
from gpuplan.launcher.frontend.sampling_checks import check_sampling, tasks_obstacle
from gpuplan.planner.backends import BACKENDS, VLLM
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Workload

ASSUMED_PROMPT_TOKENS = 512
SERVED_PROMPT_TOKENS = 4096
SERVED_SCORED_TOKENS = 64


def assumed_workload(shape: ModelShape, input_tokens: int | None, new_tokens: int, rows: int | None) -> Workload:
    """Prompts of one length: the given one, or a usual one."""
    tokens = input_tokens or min(ASSUMED_PROMPT_TOKENS, shape.context_tokens or ASSUMED_PROMPT_TOKENS)
    return Workload(tokens, tokens, new_tokens, rows=rows)


def served_workload(shape: ModelShape, input_tokens: int | None, new_tokens: int) -> Workload:
    """A server's workload: prompts of the usual length, with room for one of the longest that is let in."""
    longest = min(input_tokens or SERVED_PROMPT_TOKENS, shape.context_tokens or 2**31)
    return for_any_request(Workload(min(ASSUMED_PROMPT_TOKENS, longest), longest, new_tokens), shape)


def for_any_request(workload: Workload, shape: ModelShape) -> Workload:
    """With room for whatever a model that stays loaded may be asked: scores and schemas too."""
    if shape.encoder_only:
        return replace(workload, new_tokens=0)
    return replace(workload, scored_tokens=SERVED_SCORED_TOKENS, has_grammar=True)


def with_one_image(workload: Workload, sample: tuple[int, PromptImages]) -> Workload:
    """With room for an image in each prompt. `sample` is one's tokens and pixels."""
    tokens, image = sample
    return replace(
        workload,
        longest_prompt_tokens=max(workload.longest_prompt_tokens, workload.prompt_tokens + tokens),
        image_values=image.pixel_values,
        image_bytes=image.input_bytes,
    )


def job_constraints(job: Job, flags: Constraints) -> Constraints:
    """The constraints of a job that has one model."""
    return task_constraints(job, job.named_tasks, flags)


def task_constraints(source: ModelTask, tasks: Mapping[str, Task], flags: Constraints) -> Constraints:
    """The user's constraints on the model of `source`, in which a flag overrules the job file.

    Raises `BadInput` if `--engine` cannot run these tasks.
    """
    if flags.engine != "auto":
        check_sampling(tasks, BACKENDS[flags.engine])
    return replace(
        flags,
        dtype=flags.dtype or source.dtype,
        quantize=flags.quantize or source.quantize,
        quantizes_unasked=not any(task.kind in POOLING_KINDS for task in tasks.values()),
        suits_vllm=not tasks_obstacle(tasks, VLLM),
    )


def beside_a_generator(constraints: Constraints) -> Constraints:
    """For an encoder in a job that has another model too, for which the layout flags are meant."""
    return replace(constraints, replicas=None, pipeline=None, tensor=None, engine="auto")
