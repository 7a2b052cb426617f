"""Batches that are a pure function of the seed and their position in the run."""

import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import cv2
import grain
import jax
import numpy as np

from jaxtrain.errors import UsageError

_REPLACEMENTS = 20


class Source(Protocol):
    """Training data with random access. With a method `name(entry)`, messages call entries by their names."""

    def __len__(self) -> int:
        """The number of entries in an epoch."""

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        """Arrays of fixed shapes. All randomness must come from `rng`, and threads may call this at once.

        It raises `UsageError`, naming the file, if the entry cannot be read.
        """


class Loaded(NamedTuple):
    arrays: dict[str, Any]  # Their first axis is the example.
    entries: list[int]
    unreadable: list[str]  # For each example that had to be replaced, why.


def _joined(parts: Sequence[Loaded]) -> Loaded:
    arrays = jax.tree.map(lambda *x: np.concatenate(x), *(part.arrays for part in parts))
    return Loaded(arrays, [x for part in parts for x in part.entries], [x for part in parts for x in part.unreadable])


@dataclass(frozen=True)
class Loader:
    """Each epoch is shuffled anew, and batches run across its end."""

    source: Source
    seed: int
    batch_size: int
    threads: int = 1

    @cached_property
    def _entries(self) -> grain.MapDataset:
        return grain.MapDataset.range(len(self.source)).shuffle(self.seed).repeat()

    def _example(self, number: int) -> Loaded:
        entry, rng, problems = self._entries[number], np.random.default_rng([self.seed, number]), list[str]()
        while len(problems) < _REPLACEMENTS:
            try:
                arrays = jax.tree.map(lambda x: np.asarray(x)[None], self.source.example(entry, rng))
                return Loaded(arrays, [entry], problems[:1])
            except UsageError as error:
                problems.append(str(error))
                entry = int(rng.integers(len(self.source)))
        raise UsageError(f"{_REPLACEMENTS} examples in a row were unreadable. The first: {problems[0]}")

    def batches(self, first: int = 0, part: int = 0, parts: int = 1) -> Generator[Loaded]:
        """Endless batches from the one at position `first`, or of each only one of `parts` equal slices."""
        cv2.setNumThreads(0)  # The loader's threads already use the cores.
        size = self.batch_size // parts
        examples = grain.MapDataset.range(sys.maxsize - 1).map(
            lambda i: self._example((first + i // size) * self.batch_size + part * size + i % size)
        )
        options = grain.ReadOptions(num_threads=self.threads, prefetch_buffer_size=max(2 * size, self.threads))
        stream = iter(examples.to_iter_dataset(options).batch(size, batch_fn=_joined))
        try:
            yield from stream
        finally:
            stream.close()
