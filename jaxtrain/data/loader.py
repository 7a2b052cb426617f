"""Batches that are a pure function of the seed and the step."""

from collections.abc import Generator
from typing import Any, Protocol

import cv2
import grain
import numpy as np


class Source(Protocol):
    """Training data with random access."""

    def __len__(self) -> int:
        """The number of entries in an epoch."""

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        """Arrays of fixed shapes. All randomness must come from `rng`, and threads may call this at once."""


def batches(source: Source, seed: int, size: int, first_step: int, threads: int) -> Generator[dict[str, Any]]:
    """Endless batches, from that of `first_step` on. Each epoch is shuffled anew, and batches run across its end."""
    cv2.setNumThreads(0)  # The loader's threads already use the cores.
    examples = (
        grain.MapDataset.range(len(source))
        .shuffle(seed)
        .repeat()
        .map_with_index(lambda number, entry: source.example(entry, np.random.default_rng([seed, number])))
    )
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=max(2 * size, threads))
    stream = iter(examples[first_step * size :].to_iter_dataset(options).batch(size))
    try:
        yield from stream
    finally:
        stream.close()
