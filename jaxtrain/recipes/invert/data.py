"""What `invert` trains on: not images, but the places of those that it optimises."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Slots:
    """The optimised images as training data: which they are, and what they should show."""

    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def example(self, entry: int, rng: np.random.Generator) -> dict:
        return {"index": np.int32(entry), "target": self.labels[entry]}
