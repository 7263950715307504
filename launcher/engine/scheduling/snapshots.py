"""Prefix sharing, for a model that forgets: a recurrent state or a window is only of the point that it has reached.

So a prompt's prefill pauses where it parts from the prompt before it or after it, and a snapshot is kept there.
Prompts come in prefix order, so a few snapshots are enough.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuplan.job.prompt.tokenizer import Tokens
from gpuplan.launcher.engine.kv_cache import SlotAllocator
from gpuplan.launcher.engine.scheduling.prefix_cache import Prefix, PrefixCache, shareable_length
from gpuplan.launcher.engine.scheduling.sequence import Sequence, no_slots
from gpuplan.launcher.engine.scheduling.windows import WindowAllocator

MIN_SNAPSHOT_TOKENS = 8  # that it must save, beyond the one before it


@dataclass(eq=False)
class _Snapshot:
    tokens: Tokens
    prefix: Prefix
    is_written: bool = False  # by a step before the one being scheduled


class SnapshotCache(PrefixCache):
    """Owns the snapshots and their `state_indices`. A sequence writes its state there, so none is copied."""

    def __init__(self, allocator: SlotAllocator, windows: WindowAllocator | None, state_indices: range) -> None:
        self.allocator = allocator
        self.windows = windows
        self.state_indices = state_indices
        self._snapshots: list[_Snapshot] = []  # the most recently used last
        self._pausing: list[Sequence] = []  # running sequences that have pauses ahead
        self._last_prompt: Tokens = ()

    def begin_step(self) -> None:
        for snapshot in self._snapshots:
            snapshot.is_written = True

    def find(self, waiting: Sequence) -> Prefix | None:
        best = self._best(waiting)
        num_tokens = len(best.tokens) if best else 0
        for other in self._pausing:
            num_shared = shareable_length(waiting.request.cache_key, other.request.cache_key)
            if any(num_tokens < pause <= num_shared for pause in other.pauses):
                return None
        if best is None:
            return Prefix()
        self._snapshots.remove(best)
        self._snapshots.append(best)
        return best.prefix if best.is_written else None

    def add(self, admitted: Sequence, following: Sequence | None) -> None:
        prompt = admitted.request.cache_key
        partings = [shareable_length(prompt, self._last_prompt)]
        if following:
            partings.append(min(len(prompt) - 1, shareable_length(following.request.cache_key, prompt)))
        self._last_prompt = prompt
        position = admitted.num_computed_tokens
        for parting in sorted(partings):
            if parting >= position + MIN_SNAPSHOT_TOKENS:
                admitted.pauses.append(parting)
                position = parting
        if admitted.pauses:
            self._pausing.append(admitted)

    def take(self, sequence: Sequence, running: Iterable[Sequence]) -> int | None:
        """Keep a snapshot of a sequence whose step ends at its next pause. Returns the row to write its state to.

        None if other sequences have yet to read all the rows.
        """
        num_tokens = sequence.pauses.pop(0)
        if not sequence.pauses:
            self._pausing.remove(sequence)
        in_use = {row for other in running if other is not sequence for row in (other.state_index, *other.step_states)}
        by_age = {snapshot.prefix.state_index: snapshot for snapshot in self._snapshots}
        rows = [*(row for row in self.state_indices if row not in by_age), *by_age]
        row = next((row for row in rows if row not in in_use), None)
        if row is None:
            return None
        if row in by_age:
            self._drop(by_age[row])
        slots = sequence.slots[:num_tokens]
        self.allocator.share(slots)
        window_slots = self.windows.share_window(sequence) if self.windows else no_slots()
        self._snapshots.append(_Snapshot(sequence.request.cache_key[:num_tokens], Prefix(slots, window_slots, row)))
        return row

    def release(self, stopped: Sequence, reusable: bool) -> None:
        self.allocator.release(stopped.slots)
        if stopped.pauses:
            self._pausing.remove(stopped)

    def trim(self, waiting: Sequence) -> None:
        self._evict(but=self._best(waiting))

    def evict(self) -> None:
        self._evict(but=None)

    def _evict(self, but: _Snapshot | None) -> None:
        """Drop those that hold slots of their own. The longest go first, as they may share a shorter one's."""
        for snapshot in sorted(self._snapshots, key=lambda snapshot: -len(snapshot.tokens)):
            if snapshot is not but and not self.allocator.is_shared(snapshot.prefix.slots[-1]):
                self._drop(snapshot)

    def _best(self, waiting: Sequence) -> _Snapshot | None:
        shareable = waiting.request.cache_key[:-1]
        matches = (snapshot for snapshot in self._snapshots if shareable[: len(snapshot.tokens)] == snapshot.tokens)
        return max(matches, key=lambda snapshot: len(snapshot.tokens), default=None)

    def _drop(self, snapshot: _Snapshot) -> None:
        self._snapshots.remove(snapshot)
        self.allocator.release(snapshot.prefix.slots)
        if self.windows:
            self.windows.allocator.release(snapshot.prefix.window_slots)
