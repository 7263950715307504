"""What the scheduler knows of one request."""

from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.engine.decoding.decode_state import SideQueries
from gpuplan.launcher.engine.forward_batch import ZERO_STATE, Indices
from gpuplan.launcher.engine.scheduling.image_layout import ImageLayout
from gpuplan.launcher.request import DecodeRequest, GenerateRequest, ScoreRequest


def no_slots() -> Indices:
    return np.empty(0, dtype=np.int64)


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's place in the KV cache."""

    request: DecodeRequest
    tokens: abc.Sequence[int]  # a read-only view of the list that the request's `DecodeState` owns
    slots: Indices = field(default_factory=no_slots)
    num_computed_tokens: int = 0  # those in the KV cache, or in a step in flight
    running: bool = False
    table_row: int = -1  # of the slot table, while it runs
    admission: int = 0  # a younger sequence has a higher one
    computed_prompt_tokens: int = 0  # over all its admissions
    # While the engine expects a token that is being sampled to be appended: what stands for it in the next step.
    placeholder: int | None = None
    side_queries: SideQueries | None = None  # that go with its next logits
    # On a sequence that exists for one step, to answer a side query: whose it is, and its suffix.
    side_of: tuple[SideQueries, Tokens] | None = None
    # For windowed layers with slots of their own: a slot for each position, of which those before the start are freed.
    window_slots: Indices = field(default_factory=no_slots)
    window_start: int = 0
    # For recurrent layers. The state lags behind the computed tokens while a field's options are weighed.
    state_index: int = ZERO_STATE
    num_state_tokens: int = 0
    step_states: tuple[int, int] = (ZERO_STATE, ZERO_STATE)  # the rows that its last step read and wrote
    pauses: list[int] = field(default_factory=list)  # the lengths ahead at which a snapshot is to be taken
    images: ImageLayout | None = None  # made from the request, unless it is given
    # These are read for every sequence in every step.
    num_prompt_tokens: int = field(init=False)
    max_tokens: int = field(init=False)
    is_scored: bool = field(init=False)  # it needs logits after each token from its prompt's last on

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.request.prompt)
        self.max_tokens = self.request.max_tokens
        self.is_scored = isinstance(self.request, ScoreRequest)
        if self.images is None and isinstance(self.request, GenerateRequest) and self.request.images:
            self.images = ImageLayout(self.request)

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    def headroom(self, answer_tokens: int, min_tokens: int) -> int:
        """The further slots that it needs for an answer of this length, or else for `min_tokens` more."""
        expected = max(self.num_prompt_tokens + answer_tokens, len(self.tokens) + min_tokens)
        return max(0, min(expected, self.max_tokens) - len(self.slots))


class ScoredPosition(NamedTuple):
    """A row of logits inside a scored text: those that predict its token at `position`."""

    sequence: Sequence
    position: int


LogitsRows = list[Sequence | ScoredPosition]  # whom each row of a step's logits is for
Scheduled = list[tuple[Sequence, int]]  # each with the number of its tokens that go into the step
