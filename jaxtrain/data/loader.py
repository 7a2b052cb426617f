"""Batches that are a pure function of the seed and their position in the run."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import cv2
import grain
import jax
import numpy as np

from jaxtrain.errors import UsageError

_REPLACEMENTS = 20


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How a source's entries make batches, if not one row each in shuffled order. Set it as the source's `batching`."""

    # From a batch's position in the run to the source for it, if that changes during a run.
    at: Callable[[int], Any] | None = None
    # From a batch's entries to the source for it, whose shapes may depend on them.
    for_batch: Callable[[list[int]], Any] | None = None
    # All entries, in an order that makes neighbours alike. Each batch is then a run of them.
    by_size: Sequence[int] | np.ndarray | None = None
    rows: int | None = None  # How many rows of a batch an entry fills. Its arrays then have that first axis.
    steps: int | None = None  # For how many steps an entry stays in its row. Its arrays then have that first axis.


def _batching_of(source: object) -> Batching:
    declared = getattr(source, "batching", None)
    return declared if isinstance(declared, Batching) else Batching()


def entry_name(source: object, entry: int) -> str:
    """Returns what messages call an entry."""
    name = getattr(source, "name", None)
    return name(entry) if callable(name) else f"entry {entry}"


class Source(Protocol):
    """Training data with random access. It may also have a method `name(entry)`, and a `Batching` as `batching`."""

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
        return self._epoch_size / self._batch_entries * self._entry_steps

    @property
    def _entry_steps(self) -> int:
        return self._batching.steps or 1

    @property
    def entry_rows(self) -> int:
        return self._batching.rows or 1

    @cached_property
    def _batch_entries(self) -> int:
        return self.batch_size // self.entry_rows

    @cached_property
    def _epoch_size(self) -> int:
        size = len(self.source)
        if self._batching.by_size is not None:
            return size + -size % self._batch_entries
        if self.drop_last and size < self._batch_entries:
            raise UsageError(
                f"data.drop_last=True leaves nothing of {size} examples with batch_size={self.batch_size}. Change one."
            )
        return size - size % self._batch_entries * self.drop_last

    @cached_property
    def source(self) -> Source:
        return self.open_source()

    @cached_property
    def _batching(self) -> Batching:
        return _batching_of(self.source)

    @cached_property
    def _shuffled(self) -> grain.MapDataset:
        """Entries or, where the source has an order, batches."""
        count = len(self.source) if self._batching.by_size is None else self._epoch_size // self._batch_entries
        return grain.MapDataset.range(count).shuffle(self.seed).repeat()

    def _entry(self, number: int) -> int:
        if self._batching.by_size is not None:
            batch, place = divmod(number, self._batch_entries)
            first = min(self._shuffled[batch] * self._batch_entries, len(self.source) - self._batch_entries)
            return int(self._batching.by_size[(first + place) % len(self.source)])
        epoch, position = divmod(number, self._epoch_size)
        return self._shuffled[epoch * len(self.source) + position]

    def _source_at(self, position: int) -> tuple[Any, Sequence[int]]:
        """With the entries that may replace an unreadable one."""
        source = self._batching.at(position) if self._batching.at else self.source
        if not (for_batch := _batching_of(source).for_batch):
            return source, range(len(source))
        entries = [self._entry(position * self._batch_entries + place) for place in range(self._batch_entries)]
        return for_batch(entries), entries

    @cached_property
    def _recent_source_at(self) -> Callable[[int], tuple[Any, Sequence[int]]]:
        return lru_cache(8)(self._source_at)

    def _example(self, row_number: int) -> Loaded:
        number, row = divmod(row_number, self.entry_rows)
        entry, (source, others) = self._entry(number), self._recent_source_at(number // self._batch_entries)
        rng, problems = np.random.default_rng([self.seed, number]), list[str]()
        own = slice(row, row + 1) if self._batching.rows else None
        while len(problems) < _REPLACEMENTS:
            try:
                arrays = jax.tree.map(lambda x: np.asarray(x)[own], source.example(entry, rng))
                return Loaded(arrays, [entry], problems[:1])
            except UsageError as error:
                problems.append(str(error))
                entry = others[int(rng.integers(len(others)))]
        raise UsageError(f"{_REPLACEMENTS} examples in a row were unreadable. The first: {problems[0]}")

    def _nth_example(self, first: int, part: int, size: int, index: int) -> Loaded:
        """Counts through slice `part`, of `size` rows, of the batches from position `first` on."""
        return self._example((first + index // size) * self.batch_size + part * size + index % size)

    def batches(self, first: int = 0, part: int = 0, parts: int = 1) -> Generator[Loaded]:
        """Endless batches from the one at position `first`, or of each only one of `parts` equal slices."""
        if not self._batching.steps:
            yield from self._of_entries(first, part, parts)
            return
        first, begun = divmod(first, self._entry_steps)
        with closing(self._of_entries(first, part, parts)) as sequences:
            for arrays, entries, unreadable in sequences:
                for step in range(begun, self._entry_steps):
                    yield Loaded(jax.tree.map(itemgetter(np.s_[:, step]), arrays), entries, [] if step else unreadable)
                begun = 0

    def _of_entries(self, first: int, part: int, parts: int) -> Generator[Loaded]:
        cv2.setNumThreads(0)  # The loader's threads already use the cores.
        size, _ = self.batch_size // parts, self._shuffled  # Opened now, so that the threads do not each open it.
        reader = replace(self) if self.workers else self  # A copy holds no open source, so it can be sent.
        examples = grain.MapDataset.range(sys.maxsize - 1).map(partial(reader._nth_example, first, part, size))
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
