"""What the planner is told of a job that has no table to measure."""

from dataclasses import replace

from gpuplan.job.spec import Job
from gpuplan.launcher.frontend.sampling_checks import check_sampling, job_obstacle
from gpuplan.planner.backends import BACKENDS, VLLM
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Workload

ASSUMED_PROMPT_TOKENS = 512
SERVED_PROMPT_TOKENS = 4096


def assumed_workload(shape: ModelShape, input_tokens: int | None, new_tokens: int, rows: int | None) -> Workload:
    """Prompts of one length: the given one, or a usual one."""
    tokens = input_tokens or min(ASSUMED_PROMPT_TOKENS, shape.context_tokens or ASSUMED_PROMPT_TOKENS)
    return Workload(tokens, tokens, new_tokens, rows=rows)


def served_workload(shape: ModelShape, input_tokens: int | None, new_tokens: int) -> Workload:
    """A server's workload: prompts of the usual length, with room for one of the longest that is let in."""
    longest = min(input_tokens or SERVED_PROMPT_TOKENS, shape.context_tokens or 2**31)
    return Workload(min(ASSUMED_PROMPT_TOKENS, longest), longest, new_tokens)


def job_constraints(job: Job, flags: Constraints) -> Constraints:
    """The user's constraints, in which a flag overrules the job file. `BadInput` if `--engine` cannot run the job."""
    if flags.engine != "auto":
        check_sampling(job, BACKENDS[flags.engine])
    return replace(
        flags,
        dtype=flags.dtype or job.dtype,
        quantize=flags.quantize or job.quantize,
        suits_vllm=not job_obstacle(job, VLLM),
    )
