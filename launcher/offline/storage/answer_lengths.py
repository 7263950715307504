"""Remember how long a task's answers are, so that its next plan need not assume the limit."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping
from statistics import fmean

from gpuplan.job.spec.task import ROUTING_KEYS, Task
from gpuplan.launcher.frontend.processor import Processor
from gpuplan.planner.hardware.calibration import load_answer_lengths, save_answer_lengths
from gpuplan.planner.hardware.measured import AnswerLengths

MIN_ANSWERS = 8


def remember_lengths(model: str, counts: Mapping[Processor, Counter[int]]) -> None:
    """`counts` has, for each task, the number of answers of each length."""
    measured = {
        _key(model, processor): AnswerLengths.of(task_counts, processor.max_new_tokens)
        for processor, task_counts in counts.items()
        if task_counts.total() >= MIN_ANSWERS
    }
    if measured:
        save_answer_lengths(measured)


def expected_new_tokens(model: str, processors: Collection[Processor]) -> float | None:
    """The mean answer's length, if one of these tasks has been run before. The others count at their limits."""
    stored = load_answer_lengths()
    known = [stored.get(_key(model, processor)) for processor in processors]
    if not any(known):
        return None
    limits = (processor.max_new_tokens for processor in processors)
    return fmean(lengths.mean(limit) if lengths else limit for lengths, limit in zip(known, limits, strict=True))


def _key(model: str, processor: Processor) -> str:
    """A hash, so that no prompt is kept in the cache."""
    keys = Task.model_fields.keys() - {"max_new_tokens", "seed", "kind", *ROUTING_KEYS}
    task = processor.task.model_dump_json(include=keys, exclude_defaults=True)
    return hashlib.blake2b(f"{model} {task}".encode(errors="replace"), digest_size=8).hexdigest()
