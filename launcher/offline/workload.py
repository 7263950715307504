"""Measure a job's token counts on a sample of its table."""

import contextlib
import math
from collections.abc import Sequence

from gpuplan.job.answer_format import shared_length
from gpuplan.job.prompts import BadPrompt
from gpuplan.launcher.frontend.processor import RequestProcessor
from gpuplan.launcher.offline.row_store import RowStore, WorkItem
from gpuplan.planner.plan import Workload

SAMPLE_ROWS = 500
LONGEST_ROWS = 20  # by bytes; measured as well, since they size the KV cache


def measure_workload(row_store: RowStore, processors: Sequence[RequestProcessor]) -> Workload | None:
    """Measure the open work items. None if none of those sampled makes a valid prompt."""
    rows = row_store.open_count()
    usual = _prompts(row_store.sample(SAMPLE_ROWS), processors)
    longest = _prompts(row_store.longest(LONGEST_ROWS), processors) if rows > SAMPLE_ROWS else []
    usual = usual or longest
    if not usual:
        return None
    by_task = [[tokens for task, tokens in usual if task == index] for index in range(len(processors))]
    shared = sum(shared_length(prompts) * len(prompts) for prompts in by_task if len(prompts) > 1)
    mean = math.ceil(sum(len(tokens) for _, tokens in usual) / len(usual))
    return Workload(
        prompt_tokens=mean,
        longest_prompt_tokens=max(len(tokens) for _, tokens in usual + longest),
        new_tokens=max(_max_new_tokens(processor) for processor in processors),
        shared_tokens=min(shared // len(usual), mean - 1),
        rows=rows,
    )


def _max_new_tokens(processor: RequestProcessor) -> int:
    return min(processor.prompter.form.max_tokens, processor.prompter.context_tokens or 2**31)


def _prompts(items: Sequence[WorkItem], processors: Sequence[RequestProcessor]) -> list[tuple[int, tuple[int, ...]]]:
    prompts = []
    for item in items:
        with contextlib.suppress(BadPrompt):
            prompts.append((item.task, processors[item.task].prompter.prompt(item.cells).tokens))
    return prompts
