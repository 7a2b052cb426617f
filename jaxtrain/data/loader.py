"""The training loader, whose batches are a pure function of the seed and their position in the run.

A resumed run therefore starts at any position without replaying the data, and needs no saved iterator.
"""

import logging
import math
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

from jaxtrain.data import cache
from jaxtrain.data.sequences import SequenceSource
from jaxtrain.errors import UsageError

_MAX_READ_ATTEMPTS = 20


@dataclass(frozen=True, kw_only=True)
class Batching:
    """A declaration of how the entries of a `Source` are grouped into batches.

    By default the entries are shuffled, and each fills one row of one batch. A source that needs something else sets
    an instance of this class as its attribute `batching`. Every field is optional.

    Attributes:
      at: a function from a batch's position in the run to the source that makes this batch. Use it for augmentation
        that changes during training. The returned source must have the same entries.
      for_batch: a function from the entries of a batch to an object whose `example` makes them. Use it to pad each
        batch to a length of its own. Each new shape compiles the training step again.
      by_size: all entries, sorted so that neighbours have similar sizes (length bucketing). Each batch is then a
        contiguous slice of this order, and the batches are shuffled instead of the entries.
      rows: the number of consecutive rows that one entry fills. `example` then returns arrays (rows, ...), and
        `batch_size` must be a multiple of it.
      steps: the number of consecutive training steps for which an entry stays in its row, as in truncated
        backpropagation through time. `example` then returns arrays (steps, ...), and each step gets one slice.

    Example:
      A source of ten sequences, each of which is trained on for three steps:

      >>> import jaxtrain, numpy as np
      >>> class Sequences:
      ...     batching = jaxtrain.Batching(steps=3)
      ...     def __len__(self):
      ...         return 10
      ...     def example(self, entry, rng):
      ...         return {"x": rng.normal(size=(3, 8))}
      >>> Sequences().example(0, np.random.default_rng(0))["x"].shape  # Each step gets (batch_size, 8).
      (3, 8)
    """

    at: Callable[[int], Any] | None = None
    for_batch: Callable[[list[int]], Any] | None = None
    by_size: Sequence[int] | np.ndarray | None = None
    rows: int | None = None
    steps: int | None = None


class Source(Protocol):
    """Training data with random access, like a map-style data set in PyTorch.

    Any object with `__len__` and `example` is a source; it need not inherit from this class. `Task.source` is a
    function that opens one. The engine shuffles, batches, shards and prefetches, and it seeds each example from the
    run's seed and the example's position in the run. The batches are therefore the same after a resume, and for any
    number of threads, workers or hosts.

    A source may also have:

    - a method `name(entry) -> str`, which says what error messages call an entry;
    - an attribute `batching`, a `Batching` that changes how entries are grouped into batches.

    Example:
      >>> import jaxtrain, numpy as np
      >>> class NoisyLine:
      ...     def __len__(self):
      ...         return 100
      ...     def example(self, entry, rng):
      ...         x = np.float32([entry / 100])
      ...         return {"x": x, "y": 2 * x + rng.normal(0, 0.1)}
      >>> source: jaxtrain.Source = NoisyLine()
      >>> source.example(50, np.random.default_rng(0))["x"].tolist()
      [0.5]
    """

    def __len__(self) -> int:
        """Returns the number of entries in one epoch."""

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        """Loads and augments one example. Several threads may call this at once.

        Args:
          entry: the index of the example, from 0 to `len(self) - 1`.
          rng: the generator for all random choices. Using any other makes the run irreproducible.

        Returns:
          A dict of arrays without a batch axis. Their shapes must be the same for all entries of a batch.

        Raises:
          UsageError: if the entry cannot be read. The message should name the file. The loader then takes a random
            other entry instead.
        """


def _batching_of(source: object) -> Batching:
    declared = getattr(source, "batching", None)
    return declared if isinstance(declared, Batching) else Batching()


def entry_name(source: object, entry: int) -> str:
    """Returns what error messages call an entry."""
    name = getattr(source, "name", None)
    return name(entry) if callable(name) else f"entry {entry}"


class HostBatch(NamedTuple):
    """A batch on the host, with where its rows came from."""

    arrays: dict[str, Any]  # Each is (B, ...).
    entries: list[int]  # The source's entry in each row.
    unreadable: list[str]  # One error message for each example that had to be replaced.


def _concatenate(parts: Sequence[HostBatch]) -> HostBatch:
    return HostBatch(
        arrays=jax.tree.map(lambda *rows: np.concatenate(rows), *(part.arrays for part in parts)),
        entries=[entry for part in parts for entry in part.entries],
        unreadable=[message for part in parts for message in part.unreadable],
    )


def _init_worker(worker_index: int, worker_count: int) -> None:
    """Makes a worker process leave signals, logging and accelerators to the trainer, and exit when that does."""

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    logging.disable()
    cv2.setNumThreads(0)
    cache.sharing_processes = worker_count
    jax.config.update("jax_platforms", "cpu")
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _rows_per_worker(shard_size: int, workers: int) -> int:
    """Returns how far each worker loads ahead, so that together they hold two batches."""
    return math.ceil(2 * shard_size / workers)


@dataclass(frozen=True)
class Loader:
    """An endless stream of batches. Each epoch is shuffled anew, and a batch may span the end of an epoch.

    The entries that a run reads are numbered consecutively over all epochs. Such a number is called a draw below.
    """

    open_source: Callable[[], Any]  # It returns a `Source` or a sequence. Each worker process calls it for itself.
    seed: int
    batch_size: int
    threads: int = 1
    workers: int = 0  # The number of worker processes. With 0, threads of this process load the examples.
    drop_last: bool = False  # Whether each epoch ends with its last full batch.

    @cached_property
    def source(self) -> Source:
        source = self.open_source()
        return source if hasattr(source, "example") else SequenceSource(source)

    @property
    def steps_per_epoch(self) -> float:
        return self._draws_per_epoch / self._entries_per_batch * self._steps_per_entry

    @property
    def entry_rows(self) -> int:
        """The number of rows of a batch that one entry fills."""
        return self._batching.rows or 1

    def bytes_in_flight(self, workers: int, parts: int) -> int:
        """Returns the most shared memory that this many workers fill with one of `parts` shards of the batches."""
        shard_size = self.batch_size // parts
        # Beside its queue, each worker holds a row, and so does each end of the trainer's own queue.
        rows = workers * (_rows_per_worker(shard_size, workers) + 3) + shard_size
        return rows * sum(array.nbytes for array in jax.tree.leaves(self._load_row(0).arrays))

    def batches(self, first: int = 0, part: int = 0, parts: int = 1) -> Generator[HostBatch]:
        """Yields the batches from position `first` on. Each is cut into `parts` equal shards, and `part` is loaded."""
        if not self._batching.steps:
            yield from self._batches_of_entries(first, part, parts)
            return
        first_sequence, first_step = divmod(first, self._steps_per_entry)
        with closing(self._batches_of_entries(first_sequence, part, parts)) as sequences:
            for arrays, entries, unreadable in sequences:
                for step in range(first_step, self._steps_per_entry):
                    step_arrays = jax.tree.map(itemgetter(np.s_[:, step]), arrays)
                    yield HostBatch(step_arrays, entries, unreadable if step == 0 else [])
                first_step = 0

    def _batches_of_entries(self, first: int, part: int, parts: int) -> Generator[HostBatch]:
        """Yields batches of whole entries. With `Batching.steps`, their arrays are (B, steps, ...)."""
        cv2.setNumThreads(0)  # The loader's threads already occupy the cores.
        _ = self._shuffled_indices  # This opens the source now, so that the threads do not each open it.
        shard_size = self.batch_size // parts
        loader = replace(self) if self.workers else self  # A fresh copy holds no open source, so it can be pickled.
        rows = grain.MapDataset.range(sys.maxsize - 1).map(partial(loader._load_shard_row, first, part, shard_size))
        if self.workers:
            buffer_size = _rows_per_worker(shard_size, self.workers)
            options = grain.MultiprocessingOptions(self.workers, per_worker_buffer_size=buffer_size)
            prefetched = rows.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options, _init_worker)
        else:
            prefetched = rows.to_iter_dataset(grain.ReadOptions(self.threads, max(2 * shard_size, self.threads)))
        stream = iter(prefetched.batch(shard_size, batch_fn=_concatenate))
        try:
            yield from stream
        finally:
            stream.close()

    def _load_shard_row(self, first: int, part: int, shard_size: int, index: int) -> HostBatch:
        """Loads row `index` of the stream that consists of shard `part` of each batch from position `first` on."""
        batches_before, row_in_shard = divmod(index, shard_size)
        return self._load_row((first + batches_before) * self.batch_size + part * shard_size + row_in_shard)

    def _load_row(self, row_in_run: int) -> HostBatch:
        """Loads one row as a batch of size 1, and replaces an unreadable entry by a random other one."""
        draw, row_in_entry = divmod(row_in_run, self.entry_rows)
        entry = self._entry_at(draw)
        source, replacements = self._cached_source_at(draw // self._entries_per_batch)
        rng = np.random.default_rng([self.seed, draw])
        as_row = slice(row_in_entry, row_in_entry + 1) if self._batching.rows else np.newaxis
        errors: list[str] = []
        while len(errors) < _MAX_READ_ATTEMPTS:
            try:
                arrays = jax.tree.map(lambda array: np.asarray(array)[as_row], source.example(entry, rng))
                return HostBatch(arrays, [entry], errors[:1])
            except UsageError as error:
                errors.append(str(error))
                entry = replacements[int(rng.integers(len(replacements)))]
        raise UsageError(f"{_MAX_READ_ATTEMPTS} examples in a row were unreadable. The first: {errors[0]}")

    def _entry_at(self, draw: int) -> int:
        source_size = len(self.source)
        if self._batching.by_size is None:
            epoch, index_in_epoch = divmod(draw, self._draws_per_epoch)
            return self._shuffled_indices[epoch * source_size + index_in_epoch]
        position, index_in_batch = divmod(draw, self._entries_per_batch)
        # The last slice of the order overlaps the one before it, so that it is a full batch too.
        start = min(self._shuffled_indices[position] * self._entries_per_batch, source_size - self._entries_per_batch)
        return int(self._batching.by_size[(start + index_in_batch) % source_size])

    def _source_at(self, position: int) -> tuple[Any, Sequence[int]]:
        """Returns the source for the batch at `position`, and the entries that may replace an unreadable one."""
        source = self._batching.at(position) if self._batching.at else self.source
        for_batch = _batching_of(source).for_batch
        if not for_batch:
            return source, range(len(source))
        first_draw = position * self._entries_per_batch
        entries = [self._entry_at(first_draw + index) for index in range(self._entries_per_batch)]
        return for_batch(entries), entries

    @cached_property
    def _cached_source_at(self) -> Callable[[int], tuple[Any, Sequence[int]]]:
        return lru_cache(8)(self._source_at)

    @cached_property
    def _batching(self) -> Batching:
        return _batching_of(self.source)

    @property
    def _steps_per_entry(self) -> int:
        return self._batching.steps or 1

    @cached_property
    def _entries_per_batch(self) -> int:
        return self.batch_size // self.entry_rows

    @cached_property
    def _draws_per_epoch(self) -> int:
        size = len(self.source)
        if self._batching.by_size is not None:
            return math.ceil(size / self._entries_per_batch) * self._entries_per_batch
        if not self.drop_last:
            return size
        if size < self._entries_per_batch:
            raise UsageError(
                f"data.drop_last=True leaves nothing of {size} examples with batch_size={self.batch_size}. Change one."
            )
        return size - size % self._entries_per_batch

    @cached_property
    def _shuffled_indices(self) -> grain.MapDataset:
        """One permutation after another of the entries or, with `Batching.by_size`, of an epoch's batches."""
        shuffles_batches = self._batching.by_size is not None
        count = self._draws_per_epoch // self._entries_per_batch if shuffles_batches else len(self.source)
        return grain.MapDataset.range(count).shuffle(self.seed).repeat()
