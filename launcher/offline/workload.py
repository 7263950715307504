"""Measure a job's token counts on a sample of its table."""

import math
import time
from collections.abc import Sequence
from itertools import islice

from gpuplan.job.answer_format import shared_length
from gpuplan.job.prompts import BadPrompt
from gpuplan.launcher.frontend.processor import RequestProcessor
from gpuplan.launcher.ipc.events import Emit, Notice
from gpuplan.launcher.offline.answer_lengths import expected_new_tokens
from gpuplan.launcher.offline.row_store import RowStore, WorkItem
from gpuplan.launcher.request import Tokens
from gpuplan.planner.plan import Workload

QUIET_SECONDS = 2
SAMPLE_ROWS = 500
LONGEST_ROWS = 20  # by bytes; measured as well, since they size the KV cache


def measure_workload(
    row_store: RowStore, model: str, processors: Sequence[RequestProcessor], emit: Emit = lambda _: None
) -> Workload | None:
    """Measure the work items that are to run. None if none of those sampled makes a valid prompt."""
    tokenized: dict[int, Tokens] = {}
    tell_at = time.monotonic() + QUIET_SECONDS

    def tokens(item: WorkItem | None) -> Tokens:
        """An item's prompt; empty if it has no valid one."""
        nonlocal tell_at
        if item is None:
            return ()
        if item.id not in tokenized:
            if time.monotonic() > tell_at:
                emit(Notice(f"Measuring the prompts, which are long: {len(tokenized):,} so far."))
                tell_at = time.monotonic() + 2 * QUIET_SECONDS
            try:
                tokenized[item.id] = processors[item.task].prompter.prompt(item.cells).tokens
            except BadPrompt:
                tokenized[item.id] = ()
        return tokenized[item.id]

    longest = list(filter(tokens, islice(row_store.longest_first(), LONGEST_ROWS)))
    usual = list(filter(tokens, row_store.sample(SAMPLE_ROWS))) or longest
    if not usual:
        return None
    by_task = [[tokens(item) for item in usual if item.task == task] for task in range(len(processors))]
    shared_by_task = [shared_length(prompts) if len(prompts) > 1 else 0 for prompts in by_task]
    shared = [shared_by_task[item.task] for item in usual]
    # In prefix order, a prompt shares the most with the one before it.
    with_predecessor = [shared_length([tokens(item), tokens(row_store.predecessor(item))]) for item in usual]
    mean = math.ceil(sum(len(tokens(item)) for item in usual) / len(usual))
    rows = row_store.count_to_run()
    return Workload(
        prompt_tokens=mean,
        longest_prompt_tokens=max(len(tokens(item)) for item in usual + longest),
        new_tokens=max(processor.max_new_tokens for processor in processors),
        shared_tokens=min(sum(shared) // len(usual), mean - 1),
        cached_tokens=min(sum(map(max, shared, with_predecessor)) // len(usual), mean - 1),
        rows=rows,
        repeated_rows=row_store.open_count() - rows,
        options=max((len(field.options) for processor in processors for field in processor.fields), default=0),
        expected_new_tokens=expected_new_tokens(model, processors),
        forced_tokens=min(sum(len(field.lead) for field in p.prompter.form.blanks) for p in processors),
    )
