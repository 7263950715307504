"""What the planner is told of a job that has no table to measure."""

import importlib.util
from dataclasses import replace

from gpuplan.job.spec import Job
from gpuplan.launcher.engine.backends.vllm_limits import check_job
from gpuplan.planner.model.checkpoint import Checkpoint
from gpuplan.planner.model.spec import ModelShape
from gpuplan.planner.plan import Constraints, Plan, Workload
from gpuplan.planner.search.options import vllm_obstacle

ASSUMED_PROMPT_TOKENS = 512
SERVED_PROMPT_TOKENS = 4096
REPAYS_VLLM_SECONDS = 1200  # ten times its start


def assumed_workload(shape: ModelShape, input_tokens: int | None, new_tokens: int, rows: int | None) -> Workload:
    tokens = input_tokens or min(ASSUMED_PROMPT_TOKENS, shape.context_tokens or ASSUMED_PROMPT_TOKENS)
    return Workload(tokens, tokens, new_tokens, rows=rows)


def served_workload(shape: ModelShape, input_tokens: int | None, new_tokens: int) -> Workload:
    """Prompts of the usual length, with room for one of the longest that is let in."""
    longest = min(input_tokens or SERVED_PROMPT_TOKENS, shape.context_tokens or 2**31)
    return Workload(min(ASSUMED_PROMPT_TOKENS, longest), longest, new_tokens)


def with_vllm_hint(plan: Plan, checkpoint: Checkpoint) -> Plan:
    constraints = Constraints(
        quantize=plan.precision.method,
        offload=any(p.offloaded for p in plan.placements),
    )
    suits = plan.path != "vllm" and not checkpoint.adapter and not vllm_obstacle(plan.shape, constraints)
    long = plan.workload.rows is None or plan.seconds > REPAYS_VLLM_SECONDS
    if not (
        plan.fits and suits and long and plan.placements[0].device.kind == "cuda" and importlib.util.find_spec("vllm")
    ):
        return plan
    hint = "vLLM is installed, and this job is long enough to repay its start: `--engine vllm` may be quicker."
    return replace(plan, reasons=(*plan.reasons, hint))


def job_constraints(job: Job, flags: Constraints) -> Constraints:
    """The limits to plan with, in which a flag overrules the job file. BadInput if the engine cannot run the job."""
    if flags.engine == "vllm":
        check_job(job)
    return replace(flags, dtype=flags.dtype or job.dtype, quantize=flags.quantize or job.quantize)
