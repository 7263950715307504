"""One forward pass, as data that can be sent to another rank."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuplan.launcher.engine.kv_cache import Indices


@dataclass(frozen=True)
class Segment:
    """One sequence's part of a batch: the last `num_tokens` of the tokens that `slots` holds."""

    num_tokens: int  # 1 in decode, and a chunk of the prompt in prefill
    slots: Indices  # by position, from the sequence's first token


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens of one step. Prefill and decode segments may be mixed."""

    tokens: Indices  # the segments' tokens end to end, with no padding
    segments: tuple[Segment, ...]
    logits_indices: Indices  # into `tokens`: those after which a token is to be sampled

    @property
    def positions(self) -> Indices:
        return np.concatenate([np.arange(len(s.slots) - s.num_tokens, len(s.slots)) for s in self.segments])

    @cached_property  # every layer asks
    def max_seq_len(self) -> int:
        return max(len(segment.slots) for segment in self.segments)

    @property
    def new_slots(self) -> Indices:
        """Where each token's keys and values are to be written."""
        return np.concatenate([segment.slots[-segment.num_tokens :] for segment in self.segments])

    @property
    def is_decode(self) -> bool:
        """True if every segment is one token, and needs logits."""
        return len(self.tokens) == len(self.logits_indices) == len(self.segments)
