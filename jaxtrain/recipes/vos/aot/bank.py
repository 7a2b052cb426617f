"""The memory bank at inference: which frames are stored, and which are evicted."""

from collections import deque

import numpy as np

from jaxtrain.recipes.vos.aot import inference
from jaxtrain.recipes.vos.aot.memory import Entry, Memory


class MemoryBank:
    """Every block's long-term and short-term memory, for one group of objects in one view.

    The long-term memory holds up to `limit` frames, or any number if that is 0, and then evicts the oldest predicted
    frame. A reference frame, whose labels were given, is never evicted, even if that exceeds the limit.
    """

    def __init__(self, entries: list[Entry], slots: int, limit: int, short_term_skip: int):
        """Starts from a reference frame's entries. The long-term memory has `slots` at first, and doubles as needed."""
        self._limit = limit
        self._long_term = inference.long_term_memory(entries, slots)
        self._recent_entries = deque([entries], maxlen=short_term_skip)  # The oldest is the short-term memory.
        self._filled_slots = 1
        self._evictable_slots: deque[int] = deque()  # These hold predicted frames, oldest first.

    def memories(self) -> list[Memory]:
        """Returns each block's memory."""
        filled_slots = np.int32(self._filled_slots)
        return [
            Memory(long_term, filled_slots, short_term)  # type: ignore[arg-type]
            for long_term, short_term in zip(self._long_term, self._recent_entries[0], strict=True)
        ]

    def add(self, entries: list[Entry], *, given: bool, long_term: bool) -> None:
        """Stores a frame's entries. A `given` frame always enters the long-term memory, a predicted one on request."""
        if given:
            self._recent_entries.clear()
        self._recent_entries.append(entries)
        if not (given or long_term):
            return

        is_full = 0 < self._limit <= self._filled_slots
        if is_full and self._evictable_slots:
            slot = self._evictable_slots.popleft()
        elif is_full and not given:
            return
        else:
            slot = self._append_slot()
        self._long_term = inference.store(self._long_term, entries, slot)
        if not given:
            self._evictable_slots.append(slot)

    def _append_slot(self) -> int:
        slot = self._filled_slots
        capacity = self._long_term[0].key.shape[1]
        if slot == capacity:
            self._long_term = [memory.with_slots(2 * capacity).long for memory in self.memories()]
        self._filled_slots += 1
        return slot
