"""Which slots of the KV pool are in use. A slot holds one token, and may be shared by many rows."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class SlotAllocator:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self._stack = np.arange(capacity, dtype=np.int64)[::-1].copy()
        self._users = np.zeros(capacity, dtype=np.int32)

    def take(self, count: int) -> Indices:
        self.free -= count
        taken = self._stack[self.free : self.free + count][::-1].copy()
        self._users[taken] = 1
        return taken

    def share(self, slots: Indices) -> None:
        self._users[slots] += 1

    def release(self, slots: Indices) -> None:
        self._users[slots] -= 1
        freed = slots[self._users[slots] == 0]
        self._stack[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)
