"""Which of an object's frames are kept, and which of them a frame reads."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxtrain.recipes.vos.sam2.model import POINTER_REACH, RECENT_ENTRIES, Memory


class Remembered(NamedTuple):
    entry: Array  # (1, g * g, C / 4)
    pointer: Array  # (1, C)


@dataclass
class ObjectMemory:
    """Keeps every prompted frame, and the tracked ones that are still within reach. Frames are keyed by their time."""

    max_prompted: int  # So many prompted frames are read at most.
    reach: int  # Pointers are read from fewer than so many frames back.
    prompted: dict[int, Remembered] = field(default_factory=dict)
    tracked: dict[int, Remembered] = field(default_factory=dict)

    def add(self, time: int, remembered: Remembered, is_prompted: bool) -> None:
        (self.prompted if is_prompted else self.tracked)[time] = remembered
        self.tracked = {then: kept for then, kept in self.tracked.items() if then > time - POINTER_REACH}

    def read(self, time: int) -> Memory:
        """Returns a memory of fixed size, whose entries and pointers are lists with the valid ones first."""
        prompted = {time - then: self.prompted[then] for then in self._nearest_prompted(time)}
        # A prompted frame beyond the limit is still read like a tracked one while it is recent.
        others = {
            time - then: kept for then, kept in (self.tracked | self.prompted).items() if time - then not in prompted
        }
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

    def _nearest_prompted(self, time: int) -> list[int]:
        return sorted(self.prompted, key=lambda then: abs(time - then))[: self.max_prompted]


def _padded(items: list[tuple[int, Array]], size: int, filler: Array) -> tuple[list[Array], np.ndarray, np.ndarray]:
    """Returns the arrays, their distances and which of them are valid."""
    distances, arrays = zip(*items, *[(0, filler)] * (size - len(items)), strict=True)
    return list(arrays), np.array(distances, np.int32), np.arange(size) < len(items)
