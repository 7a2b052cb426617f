"""Which frames a tracker remembers."""

from collections import deque

import numpy as np

from jaxtrain.recipes.vos.aot import inference
from jaxtrain.recipes.vos.aot.memory import Entry, Memory


class Bank:
    """The memories of one group of objects in one view, for all blocks.

    The long-term memory holds up to `limit` frames (0: any number) and then overwrites the oldest predicted one.
    A frame whose labels were given is never forgotten, even past the limit.
    """

    def __init__(self, entries: list[Entry], slots: int, limit: int, short_term_skip: int):
        self._limit = limit
        self._long = [Memory.of(entry, slots).long for entry in entries]
        self._short = deque([entries], maxlen=short_term_skip)
        self._filled = 1
        self._evictable: deque[int] = deque()  # The slots of predicted frames, oldest first.

    def memories(self) -> list[Memory]:
        filled = np.int32(self._filled)
        return [Memory(long, filled, short) for long, short in zip(self._long, self._short[0], strict=True)]  # type: ignore[arg-type]

    def add(self, entries: list[Entry], *, given: bool, long_term: bool) -> None:
        if given:
            self._short.clear()
        self._short.append(entries)
        full = 0 < self._limit <= self._filled
        if not given and (not long_term or (full and not self._evictable)):
            return
        slot = self._evictable.popleft() if full and self._evictable else self._filled
        if slot == self._long[0].key.shape[1]:
            self._long = [memory.grown(2 * slot).long for memory in self.memories()]
        self._long = inference.store(self._long, entries, slot)
        self._filled = max(self._filled, slot + 1)
        if not given:
            self._evictable.append(slot)
