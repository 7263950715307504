"""Turn the sequences that a step runs into its `ForwardBatch`."""

import numpy as np

from gpuplan.launcher.engine.forward_batch import CachedPrefix, ForwardBatch, ImageSpan, Indices, WindowSlots
from gpuplan.launcher.engine.scheduling.sequence import LogitsRows, Scheduled, ScoredPosition, Sequence


def build_batch(
    scheduled: Scheduled, started: Scheduled, *, has_windows: bool, has_states: bool
) -> tuple[ForwardBatch, LogitsRows]:
    """The batch, and whom each row of its logits is for.

    `started` are those that are new to their row of the slot table, each with the length of its cached prefix.
    """
    tokens: list[int] = []
    new_slots: list[int] = []
    logits_indices = []
    to_sample: LogitsRows = []
    images: list[ImageSpan] = []
    for sequence, count in scheduled:
        end = sequence.num_computed_tokens
        if sequence.placeholder is not None:
            tokens.append(sequence.placeholder)
            new_slots.append(sequence.slots.item(end - 1))
        else:
            start = end - count
            if sequence.images and start < sequence.num_prompt_tokens:
                images += _image_spans(sequence, start, end, len(tokens))
            if sequence.is_scored:
                for position in range(max(start + 1, sequence.num_prompt_tokens), min(end + 1, len(sequence.tokens))):
                    logits_indices.append(len(tokens) + position - 1 - start)
                    to_sample.append(ScoredPosition(sequence, position))
            tokens += sequence.tokens[start:end]
            new_slots += sequence.slots[start:end].tolist()
            sequence.computed_prompt_tokens += max(0, min(end, sequence.num_prompt_tokens) - start)
        if end >= len(sequence.tokens):
            logits_indices.append(len(tokens) - 1)
            to_sample.append(sequence)
    started = [(sequence, length) for sequence, length in started if length]
    rope_tokens = [sequence.request.rope_tokens for sequence, _ in scheduled]
    batch = ForwardBatch(
        tokens=_indices(tokens),
        new_slots=_indices(new_slots),
        rows=_indices([sequence.table_row for sequence, _ in scheduled]),
        query_lens=_indices([count for _, count in scheduled]),
        seq_lens=_indices([sequence.num_computed_tokens for sequence, _ in scheduled]),
        logits_indices=_indices(logits_indices),
        cached_prefixes=tuple(
            CachedPrefix(sequence.table_row, sequence.slots[:length]) for sequence, length in started
        ),
        window=_window_slots(scheduled, started) if has_windows else None,
        state_indices=np.array([sequence.step_states for sequence, _ in scheduled]) if has_states else None,
        images=tuple(images),
        rope_tokens=_indices(rope_tokens) if any(rope_tokens) else None,
    )
    return batch, to_sample


def _image_spans(sequence: Sequence, start: int, end: int, batch_index: int) -> list[ImageSpan]:
    """The image tokens among a chunk of the prompt, which goes into the batch at `batch_index`."""
    assert sequence.images is not None
    positions = np.flatnonzero(np.array(sequence.request.cache_key) < 0)
    first, stop = np.searchsorted(positions, (start, end))
    return [ImageSpan(sequence.images, int(first), positions[first:stop] - start + batch_index)] if stop > first else []


def _window_slots(scheduled: Scheduled, started: Scheduled) -> WindowSlots:
    new_slots = [s.window_slots[s.num_computed_tokens - count : s.num_computed_tokens] for s, count in scheduled]
    prefixes = (CachedPrefix(sequence.table_row, sequence.window_slots[:length].copy()) for sequence, length in started)
    return WindowSlots(np.concatenate(new_slots), tuple(prefixes))


def _indices(values: list[int]) -> Indices:
    return np.array(values, dtype=np.int64)
