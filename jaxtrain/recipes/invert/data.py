"""The training data of the goal `invert`, whose images are parameters rather than inputs."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ImageIndices:
    """A `Source` whose examples are the index of an optimised image and the class that it should show."""

    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def example(self, entry: int, rng: np.random.Generator) -> dict:
        return {"index": np.int32(entry), "target": self.labels[entry]}
