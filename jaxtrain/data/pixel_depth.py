"""The rule by which images of more than 8 bits per channel become 8-bit ones, without clipping."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MIN_LEVELS = 32  # Values that would keep fewer levels than this are stretched, as those of a thermal camera must be.


class ValueRange(NamedTuple):
    """The values that become 0 and 255."""

    black: float
    white: float

    @classmethod
    def of(cls, images: Iterable[np.ndarray]) -> Self:
        """Returns the smallest usual range that holds all values, or their own if they fill too little of that."""
        extremes = [(image.min().item(), image.max().item()) for image in images]
        lowest, highest = min(low for low, _ in extremes), max(high for _, high in extremes)
        whites = [1] if isinstance(highest, float) else []
        whites += [2**bits - 1 for bits in _BIT_DEPTHS]
        white = next((white for white in whites if highest <= white), highest)
        fits = lowest >= 0 and 255 * (highest - lowest) >= _MIN_LEVELS * white
        return cls(0, white) if fits or lowest == highest else cls(lowest, highest)

    def to_uint8(self, values: np.ndarray) -> np.ndarray:
        shares = (values.astype(np.float64) - self.black) / (self.white - self.black)
        # Equal bins undo both ways of widening 8 bits: shifting them, and scaling 255 to the new white.
        return (256 * shares).clip(0, 255).astype(np.uint8)
