"""Measure a job's token counts on a sample of its table."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from statistics import fmean

from gpuplan.errors import BadPrompt
from gpuplan.job.decoding.answer_format import shared_length
from gpuplan.job.prompt.prompts import Prompt
from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.frontend.kinds import kind_spec
from gpuplan.launcher.frontend.pieces import PieceSizes, PiecewiseProcessor
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.launcher.ipc.events import Emit, Notice
from gpuplan.launcher.offline.storage.answer_lengths import expected_new_tokens
from gpuplan.launcher.offline.storage.work_items import WorkItem, WorkItems
from gpuplan.launcher.request import GenerateRequest, WholeRequest
from gpuplan.planner.plan import Workload

QUIET_SECONDS = 2
SAMPLE_ROWS = 500
MEDIA_SAMPLE_ROWS = 20  # each size of image takes a run of the model's processor
TRIAL_ROWS = 48
MEDIA_TRIAL_ROWS = 8  # each goes to every worker whole
_WHOLE = PieceSizes(1, 0)
LONGEST_ROWS = 20  # by bytes; measured as well, since they size the KV cache


class _Prompts:
    """The prompts of the items that have been looked at."""

    def __init__(self, processors: Mapping[int, Processor], emit: Emit) -> None:
        self._processors = processors
        self._emit = emit
        self._prompts: dict[int, Prompt | None] = {}
        self._cache_keys: dict[int, Tokens] = {}
        self._tell_at = time.monotonic() + QUIET_SECONDS
        self.has_grammar = False  # in any of their requests

    def of(self, item: WorkItem) -> Prompt | None:
        """None if the item has no valid one."""
        if item.id not in self._prompts:
            if time.monotonic() > self._tell_at:
                self._emit(Notice(f"Measuring the prompts, which are long: {len(self._prompts):,} so far."))
                self._tell_at = time.monotonic() + 2 * QUIET_SECONDS
            processor = self._processors[item.task]
            (prompt,) = processor.prompts([item.input])
            self._prompts[item.id] = None if isinstance(prompt, BadPrompt) else prompt
            if isinstance(prompt, Prompt):
                request = processor.request(0, prompt, b"", 0)
                self._cache_keys[item.id] = () if isinstance(request, WholeRequest) else request.cache_key
                if isinstance(request, GenerateRequest) and request.answer_format:
                    self.has_grammar |= request.answer_format.has_grammar
        return self._prompts[item.id]

    def piece_sizes(self, item: WorkItem) -> PieceSizes:
        processor, first = self._processors[item.task], self.of(item)
        return (
            processor.piece_sizes(item.input, first) if first and isinstance(processor, PiecewiseProcessor) else _WHOLE
        )

    def cache_key(self, item: WorkItem | None) -> Tokens:
        return self._cache_keys[item.id] if item and self.of(item) else ()


def measure_workload(
    items: WorkItems, model: str, processors: Mapping[int, Processor], emit: Emit = lambda _: None
) -> Workload | None:
    """Measure the work items that are to run. None if none of those sampled makes a valid prompt."""
    processors = {index: processors[index] for index in items.tasks}
    prompts = _Prompts(processors, emit)
    longest = list(filter(prompts.of, islice(items.longest_first(), LONGEST_ROWS)))
    usual = list(filter(prompts.of, items.sample(MEDIA_SAMPLE_ROWS if items.has_media else SAMPLE_ROWS))) or longest
    if not usual:
        return None
    sampled = list(filter(None, map(prompts.of, usual + longest)))
    lengths = [len(prompt.tokens) + len(prompt.continuation) for prompt in sampled]
    mean = math.ceil(fmean(lengths[: len(usual)]))

    keys_by_task = {task: [prompts.cache_key(item) for item in usual if item.task == task] for task in processors}
    shared_by_task = {task: shared_length(keys) if len(keys) > 1 else 0 for task, keys in keys_by_task.items()}
    shared = [shared_by_task[item.task] for item in usual]
    # In prefix order, a prompt shares the most with the one before it.
    with_predecessor = [
        shared_length([key, prompts.cache_key(items.predecessor(item))]) if (key := prompts.cache_key(item)) else 0
        for item in usual
    ]
    rows = items.count_to_run()
    pieces = [prompts.piece_sizes(item) for item in usual + longest]
    images = [prompt.images for prompt in sampled if prompt.images]
    workload = Workload(
        prompt_tokens=mean,
        longest_prompt_tokens=max(*lengths, *(sizes.longest_tokens for sizes in pieces)),
        new_tokens=max((prompt.max_new_tokens for prompt in sampled), default=0),
        shared_tokens=min(sum(shared) // len(usual), mean - 1),
        cached_tokens=min(sum(map(max, shared, with_predecessor)) // len(usual), mean - 1),
        rows=math.ceil(rows * fmean(sizes.number for sizes in pieces[: len(usual)])),
        has_grammar=prompts.has_grammar,
        repeated_rows=items.open_count() - rows,
        expected_new_tokens=expected_new_tokens(model, processors.values()),
        image_values=max((one.pixel_values for one in images), default=0),
        image_bytes=max((one.input_bytes for one in images), default=0),
    )
    return with_answers_of(workload, processors)


def sample_requests(items: WorkItems, processors: Mapping[int, Processor]) -> tuple[WholeRequest, ...]:
    """An encoder's requests for its longest item, and for some at random."""
    requests = []
    at_random = items.sample(MEDIA_TRIAL_ROWS if items.has_media else TRIAL_ROWS)
    for item in {item.id: item for item in (*islice(items.longest_first(), 1), *at_random)}.values():
        (prompt,) = processors[item.task].prompts([item.input])
        if isinstance(prompt, Prompt):
            requests.append(processors[item.task].request(item.id, prompt, b"", 0))
    return tuple(request for request in requests if isinstance(request, WholeRequest))


def with_answers_of(workload: Workload, processors: Mapping[int, Processor]) -> Workload:
    """Add what these tasks' answers need, which does not depend on the table."""
    forms = [processor.answer_format for processor in processors.values() if processor.answer_format]
    return replace(
        workload,
        new_tokens=max(workload.new_tokens, *(processor.max_new_tokens for processor in processors.values())),
        options=max((len(field.options) for answer_format in forms for field in answer_format.fields), default=0),
        forced_tokens=min(
            (sum(len(field.lead) for field in answer_format.fields) for answer_format in forms), default=0
        ),
        scored_tokens=max(kind_spec(processor.task.kind).scored_tokens for processor in processors.values()),
        has_grammar=workload.has_grammar or any(answer_format.has_grammar for answer_format in forms),
    )
