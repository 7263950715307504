"""A job's token counts: measured on its table, or assumed."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.job.form import shared_length
from gpuplan.job.prompts import BadPrompt
from gpuplan.job.spec import Job
from gpuplan.launcher.model import Asker
from gpuplan.launcher.spool import Question, Spool
from gpuplan.planner.plan import Limits, Workload
from gpuplan.planner.shape import ModelShape

SAMPLE_ROWS = 500
LONGEST_ROWS = 20  # by bytes; measured as well, since they size the KV pool
ASSUMED_PROMPT_TOKENS = 512
SERVED_PROMPT_TOKENS = 4096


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


def job_limits(job: Job, flags: Limits) -> Limits:
    """A flag overrules the job file."""
    return replace(flags, dtype=flags.dtype or job.dtype, quantize=flags.quantize or job.quantize)
