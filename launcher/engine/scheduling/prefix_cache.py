"""Prefix sharing, for a model that keeps every token: a sequence can start from any point of another's prompt."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from dataclasses import dataclass, field

import numpy as np

from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.engine.forward_batch import ZERO_STATE, Indices
from gpuplan.launcher.engine.kv_cache import SlotAllocator
from gpuplan.launcher.engine.scheduling.sequence import Sequence, no_slots


@dataclass(frozen=True, eq=False)
class Prefix:
    """What has been computed of a prompt's first tokens."""

    slots: Indices = field(default_factory=no_slots)
    window_slots: Indices = field(default_factory=no_slots)  # of its last tokens only
    state_index: int = ZERO_STATE


class PrefixCache(ABC):
    """Knows the computed prefixes that a waiting sequence may share, and holds references to their slots."""

    @abstractmethod
    def find(self, waiting: Sequence) -> Prefix | None:
        """The longest prefix that it can start from. None if it should wait for one that is being computed."""

    @abstractmethod
    def add(self, admitted: Sequence, following: Sequence | None) -> None:
        """Take note of a sequence that has begun to run, and of the one that waits next."""

    @abstractmethod
    def release(self, stopped: Sequence, reusable: bool) -> None:
        """Free the slots of a sequence that no longer runs, now or when its prefix is of no more use."""

    @abstractmethod
    def trim(self, waiting: Sequence) -> None:
        """Free what is held for later sequences, but for the prefix that `find` gives this one."""

    @abstractmethod
    def evict(self) -> None:
        """Free every slot that no running sequence has."""


class NeighbourCache(PrefixCache):
    """Shares the slots of running sequences, and of one that has finished.

    A layer writes all of a step's keys before it reads any, so a prefix can be shared in the step that computes it.
    """

    def __init__(self, allocator: SlotAllocator) -> None:
        self.allocator = allocator
        # Sequences that hold slots, sorted by prompt, so that the longest shared prefix is with a neighbour.
        self._by_prompt: list[Sequence] = []
        # The youngest of the finished sequences keeps its slots. Prompts come in prefix order, so it is the one
        # with which the next can share the most.
        self._last_finished: Sequence | None = None

    def find(self, waiting: Sequence) -> Prefix:
        best = no_slots()
        index = bisect_left(self._by_prompt, _prompt(waiting), key=_prompt)
        for other in self._by_prompt[max(0, index - 1) : index + 1]:
            length = _reusable_length(waiting, other)
            if length > len(best):
                best = other.slots[:length]
        return Prefix(best)

    def add(self, admitted: Sequence, following: Sequence | None) -> None:
        insort(self._by_prompt, admitted, key=_prompt)

    def release(self, stopped: Sequence, reusable: bool) -> None:
        is_youngest = not self._last_finished or stopped.admission > self._last_finished.admission
        if reusable and is_youngest:
            self.evict()
            self._last_finished = stopped
        else:
            self._drop(stopped)

    def trim(self, waiting: Sequence) -> None:
        finished = self._last_finished
        if not finished:
            return
        length = _reusable_length(waiting, finished)
        self.allocator.release(finished.slots[length:])
        finished.slots = finished.slots[:length]
        finished.num_computed_tokens = length

    def evict(self) -> None:
        if self._last_finished:
            self._drop(self._last_finished)
            self._last_finished = None

    def _drop(self, sequence: Sequence) -> None:
        self._by_prompt.remove(sequence)
        self.allocator.release(sequence.slots)


def shareable_length(prompt: Tokens, other: Tokens) -> int:
    """How many of a prompt's first tokens are also `other`'s. Never its last: that one's logits are needed."""
    max_length = min(len(prompt) - 1, len(other))
    mismatches = np.flatnonzero(np.array(prompt[:max_length]) != np.array(other[:max_length]))
    return int(mismatches[0]) if len(mismatches) else max_length


def _reusable_length(sequence: Sequence, other: Sequence) -> int:
    return shareable_length(_prompt(sequence), _prompt(other)[: other.num_computed_tokens])


def _prompt(sequence: Sequence) -> Tokens:
    return sequence.request.cache_key
