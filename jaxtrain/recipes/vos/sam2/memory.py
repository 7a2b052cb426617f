"""Which of an object's frames are kept, and which of them a frame reads."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxtrain.recipes.vos.sam2.model import POINTER_REACH, RECENT_ENTRIES, Memory


class Remembered(NamedTuple):
    entry: Array  # (1, g * g, C / 4)
    pointer: Array  # (1, C)
    score: Array  # (1,): above 0 if the object is in the frame.


@dataclass
class ObjectMemory:
    """Keeps a few prompted frames, and the other frames that are still within reach. Frames are keyed by their time."""

    max_prompted: int
    reach: int  # Pointers are read from fewer than so many frames back.
    prompted: dict[int, Remembered] = field(default_factory=dict)
    tracked: dict[int, Remembered] = field(default_factory=dict)

    def add(self, time: int, remembered: Remembered, is_prompted: bool) -> None:
        (self.prompted if is_prompted else self.tracked)[time] = remembered
        if len(self.prompted) > self.max_prompted:
            # The frame is still read like a tracked one while it is recent.
            surplus = self._least_needed_prompt()
            self.tracked[surplus] = self.prompted.pop(surplus)
        self.tracked = {then: kept for then, kept in self.tracked.items() if then > time - POINTER_REACH}

    def _least_needed_prompt(self) -> int:
        """Returns the oldest frame without the object, or else the oldest correction. The first prompt goes last."""
        times = sorted(self.prompted)
        without_object = [time for time in times if self.prompted[time].score[0] <= 0]
        if without_object:
            return without_object[0]
        return times[1] if self.max_prompted > 1 else times[0]

    def read(self, time: int) -> Memory:
        """Returns a memory of fixed size, whose entries and pointers are lists with the valid ones first."""
        prompted = {time - then: kept for then, kept in self.prompted.items()}
        others = {time - then: kept for then, kept in self.tracked.items() if then not in self.prompted}
        entries = [(0, kept.entry) for kept in prompted.values()]
        entries += [(distance, kept.entry) for distance, kept in others.items() if 1 <= distance <= RECENT_ENTRIES]
        pointers = [(distance, kept.pointer) for distance, kept in prompted.items() if distance >= 0]
        pointers += [(distance, kept.pointer) for distance, kept in others.items() if 1 <= distance < self.reach]

        filler = next(iter(prompted.values()))
        entry_arrays, entry_distances, entry_valid = _padded(entries, self.max_prompted + RECENT_ENTRIES, filler.entry)
        pointer_arrays, distances, pointer_valid = _padded(
            pointers, self.max_prompted + POINTER_REACH - 1, filler.pointer
        )
        shares = (distances / max(self.reach - 1, 1)).astype(np.float32)
        return Memory(entry_arrays, entry_distances, entry_valid, pointer_arrays, shares, pointer_valid)  # type: ignore[arg-type]


def _padded(items: list[tuple[int, Array]], size: int, filler: Array) -> tuple[list[Array], np.ndarray, np.ndarray]:
    """Returns the arrays, their distances and which of them are valid."""
    distances, arrays = zip(*items, *[(0, filler)] * (size - len(items)), strict=True)
    return list(arrays), np.array(distances, np.int32), np.arange(size) < len(items)
