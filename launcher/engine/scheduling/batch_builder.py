"""Turn the sequences that a step runs into its `ForwardBatch`."""

import numpy as np

from gpuplan.launcher.engine.forward_batch import CachedPrefix, ForwardBatch, ImageSpan, Indices, WindowSlots
from gpuplan.launcher.engine.scheduling.image_layout import NUM_AXES
from gpuplan.launcher.engine.scheduling.sequence import LogitsRows, Scheduled, ScoredPosition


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
                images += sequence.images.spans(start, end, len(tokens))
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
        grid_shifts=_grid_shifts(scheduled, len(tokens)),
        rope_tokens=_indices(rope_tokens) if any(rope_tokens) else None,
    )
    return batch, to_sample


def _grid_shifts(scheduled: Scheduled, num_tokens: int) -> Indices | None:
    shifts = None
    stop = 0
    for sequence, count in scheduled:
        stop += count
        if sequence.images and sequence.images.has_grids:
            if shifts is None:
                shifts = np.zeros((NUM_AXES, num_tokens), dtype=np.int64)
            end = sequence.num_computed_tokens
            shifts[:, stop - count : stop] = sequence.images.shifts(end - count, end)
    return shifts


def _window_slots(scheduled: Scheduled, started: Scheduled) -> WindowSlots:
    new_slots = [s.window_slots[s.num_computed_tokens - count : s.num_computed_tokens] for s, count in scheduled]
    prefixes = (CachedPrefix(sequence.table_row, sequence.window_slots[:length].copy()) for sequence, length in started)
    return WindowSlots(np.concatenate(new_slots), tuple(prefixes))


def _indices(values: list[int]) -> Indices:
    return np.array(values, dtype=np.int64)
