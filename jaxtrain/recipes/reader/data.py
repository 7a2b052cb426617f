"""Training examples: each question fills one row of a batch for each of its passages."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together
from jaxtrain.data.loader import Batching
from jaxtrain.errors import UsageError
from jaxtrain.recipes.reader import corpus, generated
from jaxtrain.recipes.reader.encoding import NO_ROW, Encoder, Row, as_arrays

_MOST_TRIES = 1000


def list_split(data: ConfigDict, split: str) -> corpus.Corpus:
    return (corpus if data.root else generated).list_split(data, split)


class Examples:
    """A question with no answer in its passages gives way to a random other, whose first row counts it `skipped`."""

    def __init__(self, config: ConfigDict):
        if config.batch_size % config.data.passages:
            refuse_together(config, "batch_size", "data.passages", "It counts passages, so it must be a multiple.")
        self._corpus, self._encoder = list_split(config.data, config.data.train_split), Encoder(config)
        self._rows = config.data.passages
        self.batching = Batching(rows=self._rows, for_batch=self.for_batch)
        self._answerable(0, np.random.default_rng(0))  # Data that has none is refused before anything compiles.

    def __len__(self) -> int:
        return len(self._corpus.questions)

    def name(self, entry: int) -> str:
        return self._corpus.questions[entry].where

    def for_batch(self, entries: list[int]) -> "_Batch":
        rng = np.random.default_rng(entries)
        chosen = {entry: self._answerable(entry, rng) for entry in entries}
        shape, batch = self._encoder.shape_of([row for rows, _ in chosen.values() for row in rows]), _Batch()
        for entry, (rows, skipped) in chosen.items():
            arrays = [as_arrays(row, shape) for row in rows + [NO_ROW] * (self._rows - len(rows))]
            batch[entry] = jax.tree.map(lambda *x: np.stack(x), *arrays)
            batch[entry]["skipped"] = np.int32(skipped * (np.arange(self._rows) == 0))
        return batch

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        return self.for_batch([entry]).example(entry, rng)

    def _answerable(self, entry: int, rng: np.random.Generator) -> tuple[list[Row], int]:
        for skipped in range(_MOST_TRIES):
            rows = self._encoder.rows(self._corpus, self._corpus.questions[entry], training=True)
            if any(row.spans for row in rows):
                return rows, skipped
            entry = int(rng.integers(len(self)))
        raise UsageError(
            f"{_MOST_TRIES} questions in a row had no answer in their passages, such as {self.name(entry)}. "
            "Check data.answers_key."
        )


class _Batch(dict[int, dict[str, Any]]):
    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        return self[entry]
