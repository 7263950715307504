"""One forward pass, as data that can be sent to another process."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuplan.launcher.engine.kv_cache import Indices


@dataclass(frozen=True)
class Segment:
    """One row's part of a step: the last `n_tokens` of the tokens that `slots` holds."""

    n_tokens: int
    slots: Indices  # by position, from the row's first token


@dataclass(frozen=True)
class ForwardBatch:
    tokens: Indices  # the segments' tokens end to end, with no padding
    segments: tuple[Segment, ...]
    logits_at: Indices  # the places in `tokens` after which a token is to be chosen

    @property
    def positions(self) -> Indices:
        return np.concatenate([np.arange(len(s.slots) - s.n_tokens, len(s.slots)) for s in self.segments])

    @cached_property  # every layer asks
    def longest(self) -> int:
        return max(len(segment.slots) for segment in self.segments)

    @property
    def new_slots(self) -> Indices:
        return np.concatenate([segment.slots[-segment.n_tokens :] for segment in self.segments])
