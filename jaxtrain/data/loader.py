"""Batches that are a pure function of the seed and their position in the run."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import cv2
import grain
import jax
import numpy as np

from jaxtrain.errors import UsageError

_REPLACEMENTS = 20


class Source(Protocol):
    """Training data with random access.

    With a method `name(entry)`, messages call entries by their names. One that changes during a run has a method
    `at(position)`, which gives the source for the batch of that number.
    """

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


def _become_worker(index: int, count: int) -> None:
    """A worker leaves signals and messages to the trainer, and does not outlive it."""

    def follow_the_trainer() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.disable()
    cv2.setNumThreads(0)
    jax.config.update("jax_platforms", "cpu")
    threading.Thread(target=follow_the_trainer, daemon=True).start()


@dataclass(frozen=True)
class Loader:
    """Each epoch is shuffled anew, and batches run across its end. Each of the `workers` opens the source itself."""

    open_source: Callable[[], Source]
    seed: int
    batch_size: int
    threads: int = 1
    workers: int = 0
    drop_last: bool = False  # Each epoch then ends with its last whole batch.

    @property
    def steps_per_epoch(self) -> float:
        return self._epoch_size / self.batch_size

    @cached_property
    def _epoch_size(self) -> int:
        size = len(self.source)
        if self.drop_last and size < self.batch_size:
            raise UsageError(
                f"data.drop_last=True leaves nothing of {size} examples with batch_size={self.batch_size}. Change one."
            )
        return size - size % self.batch_size * self.drop_last

    @cached_property
    def source(self) -> Source:
        return self.open_source()

    @cached_property
    def _entries(self) -> grain.MapDataset:
        return grain.MapDataset.range(len(self.source)).shuffle(self.seed).repeat()

    def _example(self, number: int) -> Loaded:
        epoch, position = divmod(number, self._epoch_size)
        entry = self._entries[epoch * len(self.source) + position]
        rng, problems = np.random.default_rng([self.seed, number]), list[str]()
        source = self.source.at(number // self.batch_size) if hasattr(self.source, "at") else self.source
        while len(problems) < _REPLACEMENTS:
            try:
                arrays = jax.tree.map(lambda x: np.asarray(x)[None], source.example(entry, rng))
                return Loaded(arrays, [entry], problems[:1])
            except UsageError as error:
                problems.append(str(error))
                entry = int(rng.integers(len(self.source)))
        raise UsageError(f"{_REPLACEMENTS} examples in a row were unreadable. The first: {problems[0]}")

    def batches(self, first: int = 0, part: int = 0, parts: int = 1) -> Generator[Loaded]:
        """Endless batches from the one at position `first`, or of each only one of `parts` equal slices."""
        cv2.setNumThreads(0)  # The loader's threads already use the cores.
        size, _ = self.batch_size // parts, self._entries  # Opened now, so that the threads do not each open it.
        reader = replace(self) if self.workers else self  # A copy holds no open source, so it can be sent.
        examples = grain.MapDataset.range(sys.maxsize - 1).map(
            lambda i: reader._example((first + i // size) * self.batch_size + part * size + i % size)
        )
        if self.workers:
            pool = grain.MultiprocessingOptions(self.workers, per_worker_buffer_size=-(-2 * size // self.workers))
            read = examples.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(pool, _become_worker)
        else:
            read = examples.to_iter_dataset(grain.ReadOptions(self.threads, max(2 * size, self.threads)))
        stream = iter(read.batch(size, batch_fn=_joined))
        try:
            yield from stream
        finally:
            stream.close()
