"""The slots of the windowed layers, which a sequence gives back as its tokens leave the window."""

import numpy as np

from gpuplan.launcher.engine.forward_batch import Indices
from gpuplan.launcher.engine.kv_cache import SlotAllocator
from gpuplan.launcher.engine.scheduling.sequence import Sequence
from gpuplan.planner.plan import WINDOW_SLACK_TOKENS

REWIND_TOKENS = WINDOW_SLACK_TOKENS // 2  # kept behind the window. The other half lets slots be freed in runs


class WindowAllocator:
    """Gives each running sequence a slot for its positions from `window_start` to `num_computed_tokens`.

    `BatchLimits.window_tokens` has room for every sequence and snapshot, and for a step. So it never runs out.
    """

    def __init__(self, window: int, capacity: int) -> None:
        self.window = window
        self.allocator = SlotAllocator(capacity)

    def start(self, sequence: Sequence, prefix_slots: Indices) -> None:
        """Begin with the slots of the last tokens of its cached prefix."""
        self.allocator.share(prefix_slots)
        sequence.window_start = sequence.num_computed_tokens - len(prefix_slots)
        sequence.window_slots = np.zeros(max(sequence.max_tokens, len(sequence.tokens)), dtype=np.int64)
        sequence.window_slots[sequence.window_start : sequence.num_computed_tokens] = prefix_slots

    def extend(self, sequence: Sequence, count: int) -> None:
        """Give it slots for its next tokens."""
        start = sequence.num_computed_tokens
        missing = start + count - len(sequence.window_slots)
        if missing > 0:
            sequence.window_slots = np.pad(sequence.window_slots, (0, missing))
        sequence.window_slots[start : start + count] = self.allocator.allocate(count)

    def slide(self, sequence: Sequence) -> None:
        """Free what has left its window. This must come before the step is scheduled, since the step may reuse it."""
        first_needed = sequence.num_computed_tokens - self.window
        if first_needed - sequence.window_start >= WINDOW_SLACK_TOKENS:
            start = first_needed - REWIND_TOKENS
            self.allocator.release(sequence.window_slots[sequence.window_start : start])
            sequence.window_start = start

    def can_rewind(self, sequence: Sequence, num_tokens: int) -> bool:
        """True if it still has the window that ends after its first `num_tokens` tokens."""
        return sequence.window_start <= self._window_start(num_tokens)

    def rewind(self, sequence: Sequence, num_tokens: int) -> None:
        """Free the slots of all but its first `num_tokens` tokens."""
        first_freed = max(num_tokens, sequence.window_start)
        self.allocator.release(sequence.window_slots[first_freed : sequence.num_computed_tokens])
        sequence.window_start = min(sequence.window_start, num_tokens)

    def share_window(self, sequence: Sequence) -> Indices:
        """A new reference to the slots that its next token attends to."""
        stop = sequence.num_computed_tokens
        slots = sequence.window_slots[self._window_start(stop) : stop].copy()
        self.allocator.share(slots)
        return slots

    def _window_start(self, position: int) -> int:
        return max(0, position - self.window + 1)
