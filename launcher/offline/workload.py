"""Measure a job's token counts on a sample of its table."""

import contextlib
from collections.abc import Sequence

from gpuplan.job.answer_format import shared_length
from gpuplan.job.prompts import BadPrompt
from gpuplan.launcher.frontend.processor import RequestProcessor
from gpuplan.launcher.offline.row_store import RowStore, WorkItem
from gpuplan.planner.plan import Workload

SAMPLE_ROWS = 500
LONGEST_ROWS = 20  # by bytes; measured as well, since they size the KV pool


def measure_workload(row_store: RowStore, processors: Sequence[RequestProcessor]) -> Workload | None:
    """Of the questions that are still open. None if none of those sampled can be asked."""
    rows = row_store.open_count()
    usual = _prompts(row_store.sample(SAMPLE_ROWS), processors)
    longest = _prompts(row_store.longest(LONGEST_ROWS), processors) if rows > SAMPLE_ROWS else []
    if not (usual := usual or longest):
        return None
    by_task = [[tokens for task, tokens in usual if task == at] for at in range(len(processors))]
    shared = sum(shared_length(prompts) * len(prompts) for prompts in by_task if len(prompts) > 1)
    mean = -(-sum(len(tokens) for _, tokens in usual) // len(usual))
    return Workload(
        prompt_tokens=mean,
        longest_prompt_tokens=max(len(tokens) for _, tokens in usual + longest),
        new_tokens=max(_most_new_tokens(processor) for processor in processors),
        shared_tokens=min(shared // len(usual), mean - 1),
        rows=rows,
    )


def _most_new_tokens(processor: RequestProcessor) -> int:
    return min(processor.prompter.form.max_tokens, processor.prompter.context_tokens or 2**31)


def _prompts(
    questions: Sequence[WorkItem], processors: Sequence[RequestProcessor]
) -> list[tuple[int, tuple[int, ...]]]:
    prompts = []
    for question in questions:
        with contextlib.suppress(BadPrompt):
            prompts.append((question.task, processors[question.task].prompter.prompt(question.cells).tokens))
    return prompts
