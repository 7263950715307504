"""A job's token counts: measured on its table, or assumed."""

import contextlib
import importlib.util
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.job.form import shared_length
from gpuplan.job.prompts import BadPrompt
from gpuplan.job.spec import Job
from gpuplan.launcher.model import Asker
from gpuplan.launcher.placer import method_of
from gpuplan.launcher.spool import Question, Spool
from gpuplan.launcher.vllm_limits import check_job
from gpuplan.planner.checkpoint import Checkpoint
from gpuplan.planner.choices import vllm_obstacle
from gpuplan.planner.plan import Limits, Plan, Workload
from gpuplan.planner.shape import ModelShape

SAMPLE_ROWS = 500
LONGEST_ROWS = 20  # by bytes; measured as well, since they size the KV pool
ASSUMED_PROMPT_TOKENS = 512
SERVED_PROMPT_TOKENS = 4096
REPAYS_VLLM_SECONDS = 1200  # ten times its start


def measure_workload(spool: Spool, askers: Sequence[Asker]) -> Workload | None:
    """Of the questions that are still open. None if none of those sampled can be asked."""
    rows = spool.open_count()
    usual = _prompts(spool.sample(SAMPLE_ROWS), askers)
    longest = _prompts(spool.longest(LONGEST_ROWS), askers) if rows > SAMPLE_ROWS else []
    if not (usual := usual or longest):
        return None
    by_task = [[tokens for task, tokens in usual if task == at] for at in range(len(askers))]
    shared = sum(shared_length(prompts) * len(prompts) for prompts in by_task if len(prompts) > 1)
    mean = -(-sum(len(tokens) for _, tokens in usual) // len(usual))
    return Workload(
        prompt_tokens=mean,
        longest_prompt_tokens=max(len(tokens) for _, tokens in usual + longest),
        new_tokens=max(_most_new_tokens(asker) for asker in askers),
        shared_tokens=min(shared // len(usual), mean - 1),
        rows=rows,
    )


def _most_new_tokens(asker: Asker) -> int:
    return min(asker.prompter.form.most_tokens, asker.prompter.context_tokens or 2**31)


def _prompts(questions: Sequence[Question], askers: Sequence[Asker]) -> list[tuple[int, tuple[int, ...]]]:
    prompts = []
    for question in questions:
        with contextlib.suppress(BadPrompt):
            prompts.append((question.task, askers[question.task].prompter.prompt(question.cells).tokens))
    return prompts


def assumed_workload(shape: ModelShape, input_tokens: int | None, new_tokens: int, rows: int | None) -> Workload:
    tokens = input_tokens or min(ASSUMED_PROMPT_TOKENS, shape.context_tokens or ASSUMED_PROMPT_TOKENS)
    return Workload(tokens, tokens, new_tokens, rows=rows)


def served_workload(shape: ModelShape, input_tokens: int | None, new_tokens: int) -> Workload:
    """Prompts of the usual length, with room for one of the longest that is let in."""
    longest = min(input_tokens or SERVED_PROMPT_TOKENS, shape.context_tokens or 2**31)
    return Workload(min(ASSUMED_PROMPT_TOKENS, longest), longest, new_tokens)


def with_vllm_hint(plan: Plan, checkpoint: Checkpoint) -> Plan:
    limits = Limits(
        quantize=method_of(plan.precision),
        offload=any(p.offloaded for p in plan.placements),
    )
    suits = plan.path != "vllm" and not checkpoint.adapter and not vllm_obstacle(plan.shape, limits)
    long = plan.workload.rows is None or plan.seconds > REPAYS_VLLM_SECONDS
    if not (
        plan.fits and suits and long and plan.placements[0].device.kind == "cuda" and importlib.util.find_spec("vllm")
    ):
        return plan
    hint = "vLLM is installed, and this job is long enough to repay its start: `--engine vllm` may be quicker."
    return replace(plan, reasons=(*plan.reasons, hint))


def job_limits(job: Job, flags: Limits) -> Limits:
    """The limits to plan with, in which a flag overrules the job file. BadInput if the engine cannot run the job."""
    if flags.engine == "vllm":
        check_job(job)
    return replace(flags, dtype=flags.dtype or job.dtype, quantize=flags.quantize or job.quantize)
