"""One forward pass, as data that can be sent to another rank. Its size does not grow with what is cached."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuplan.job.prompt.vision import PromptImage
from gpuplan.planner.cost.step_log import StepShape
from gpuplan.planner.plan import SPARE_STATES

Indices = NDArray[np.signedinteger]

# Rows of a recurrent layer's states. After these two come those of the slot table's rows, and then the snapshots.
ZERO_STATE = 0  # never written
DISCARDED_STATE = 1  # never read
FIRST_STATE = SPARE_STATES


class Segment(NamedTuple):
    """One sequence's part of a batch: the last `num_tokens` of the tokens that `slots` holds."""

    num_tokens: int  # 1 in decode, and a chunk of the prompt in prefill
    slots: Indices  # by position, from the sequence's first token


class CachedPrefix(NamedTuple):
    """The slots with which a newly admitted sequence's row of the slot table begins."""

    table_row: int
    slots: Indices


class WindowSlots(NamedTuple):
    """The fields of a batch that differ for windowed layers, where those have slots of their own."""

    new_slots: Indices
    cached_prefixes: tuple[CachedPrefix, ...]  # only the slots within the window mean anything


class ImageSpan(NamedTuple):
    """The tokens of a batch that stand for one image of one prompt."""

    image: PromptImage
    first: int  # how many of its tokens come before these
    indices: Indices  # into the batch's tokens


class StepInputs(NamedTuple):
    """`ForwardBatch.packed` on the device. Each has an element for every token."""

    tokens: Tensor
    positions: Tensor
    rows: Tensor  # of the slot table
    new_slots: Tensor


def placeholder(index: int) -> int:
    """What stands for the token that the previous step is sampling from this row of its logits."""
    return ~index


def fill_placeholders(tokens: Tensor, sampled: Tensor) -> None:
    """Replace each placeholder among `tokens` with its sampled token, with no visit to the host."""
    awaited = sampled.index_select(0, tokens.bitwise_not().clamp_(min=0))
    # A row whose logits were not finite has no token. It runs on token 0, and that result is dropped.
    torch.where(tokens < 0, awaited.clamp_(min=0), tokens, out=tokens)


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """The tokens of one step, end to end with no padding. Prefill and decode may be mixed."""

    # For each token.
    tokens: Indices  # a negative one is a `placeholder`
    new_slots: Indices  # where its keys and values are to be written
    # For each sequence.
    rows: Indices  # of the slot table
    query_lens: Indices  # its tokens in this step
    seq_lens: Indices  # those, and the cached ones before them

    logits_indices: Indices  # into `tokens`: those after which a token is to be sampled
    cached_prefixes: tuple[CachedPrefix, ...] = ()
    window: WindowSlots | None = None
    state_indices: Indices | None = (
        None  # [sequences, 2]: from where each reads its recurrent state, and where to write it
    )
    images: tuple[ImageSpan, ...] = ()
    grid_shifts: Indices | None = None  # [axes, tokens]: what M-RoPE adds to the positions, if anything
    rope_tokens: Indices | None = None  # each sequence's, if any has some

    @classmethod
    def of(cls, segments: Sequence[Segment], tokens: Indices, *, all_logits: bool = False) -> "ForwardBatch":
        """A batch that names all of its slots. Each segment gets logits, and the state of its own row."""
        query_lens = np.array([segment.num_tokens for segment in segments])
        seq_lens = np.array([len(segment.slots) for segment in segments])
        own_states = FIRST_STATE + np.arange(len(segments))
        return cls(
            tokens=tokens,
            new_slots=np.concatenate([slots[-num_tokens:] for num_tokens, slots in segments]),
            rows=np.arange(len(segments)),
            query_lens=query_lens,
            seq_lens=seq_lens,
            logits_indices=np.arange(len(tokens)) if all_logits else np.cumsum(query_lens) - 1,
            cached_prefixes=tuple(CachedPrefix(row, slots[:-n]) for row, (n, slots) in enumerate(segments)),
            state_indices=np.column_stack((np.where(seq_lens == query_lens, ZERO_STATE, own_states), own_states)),
        )

    def for_windows(self) -> "ForwardBatch":
        """The batch with the windowed layers' slots."""
        assert self.window is not None
        return replace(self, new_slots=self.window.new_slots, cached_prefixes=self.window.cached_prefixes)

    def packed(self) -> Indices:
        """The fields of `StepInputs` as the rows of one array, so that they take one upload."""
        query_ends = np.cumsum(self.query_lens)
        positions = np.arange(len(self.tokens)) + np.repeat(self.seq_lens - query_ends, self.query_lens)
        rows = np.repeat(self.rows, self.query_lens)
        return np.array([self.tokens, positions, rows, self.new_slots], dtype=np.int64)

    @cached_property  # every layer asks
    def max_seq_len(self) -> int:
        return int(self.seq_lens.max())

    @property
    def work(self) -> StepShape:
        """The batch as the time model describes one."""
        mean_position = np.dot(self.query_lens, self.seq_lens - self.query_lens / 2) / len(self.tokens)
        return StepShape(len(self.tokens), len(self.logits_indices), float(mean_position), self.is_decode)

    @property
    def has_placeholders(self) -> bool:
        return bool(self.tokens.min() < 0)

    @property
    def is_decode(self) -> bool:
        """True if every sequence has one token, and needs logits."""
        return len(self.tokens) == len(self.logits_indices) == len(self.rows)
