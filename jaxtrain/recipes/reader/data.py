"""Training examples. Each question fills one row of a batch for each of its passages."""

from dataclasses import dataclass

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together
from jaxtrain.data.loader import Batching
from jaxtrain.errors import UsageError
from jaxtrain.recipes.reader.corpus import list_split
from jaxtrain.recipes.reader.encoding import PADDING_ROW, Row, RowEncoder, RowShape, row_arrays
from jaxtrain.recipes.reader.generated import generate_split
from jaxtrain.recipes.reader.questions import Corpus

_MAX_SKIPPED_IN_A_ROW = 1000
Example = dict[str, np.ndarray]  # The arrays of `row_arrays` and `skipped`, each with a first axis of `data.passages`.


def load_split(data: ConfigDict, split: str) -> Corpus:
    """Reads a split from `data.root`, or generates it if the root is empty."""
    return list_split(data, split) if data.root else generate_split(data, split)


@dataclass(frozen=True)
class _EncodedBatch:
    """The source of one batch, whose examples are already padded to a common shape."""

    examples: dict[int, Example]

    def example(self, entry: int, rng: np.random.Generator) -> Example:
        return self.examples[entry]


class TrainingQuestions:
    """A `Source` of questions. One that has no answer in its passages is replaced by a random other question."""

    def __init__(self, config: ConfigDict):
        if config.batch_size % config.data.passages:
            refuse_together(config, "batch_size", "data.passages", "It counts passages, so it must be a multiple.")
        self._corpus = load_split(config.data, config.data.train_split)
        self._encoder = RowEncoder(config)
        self._rows_per_question = config.data.passages
        self.batching = Batching(rows=self._rows_per_question, for_batch=self.for_batch)
        self._encode_answerable(0, np.random.default_rng(0))  # Data without answers is refused before compilation.

    def __len__(self) -> int:
        return len(self._corpus.questions)

    def name(self, entry: int) -> str:
        return self._corpus.questions[entry].where

    def for_batch(self, entries: list[int]) -> _EncodedBatch:
        """Encodes a whole batch at once, because its longest row decides the padding of all."""
        rng = np.random.default_rng(entries)
        encoded = {entry: self._encode_answerable(entry, rng) for entry in entries}
        shape = self._encoder.padded_shape([row for rows, _ in encoded.values() for row in rows])
        return _EncodedBatch({entry: self._stack(rows, skipped, shape) for entry, (rows, skipped) in encoded.items()})

    def example(self, entry: int, rng: np.random.Generator) -> Example:
        return self.for_batch([entry]).example(entry, rng)

    def _encode_answerable(self, entry: int, rng: np.random.Generator) -> tuple[list[Row], int]:
        """Returns the rows of this question or of its replacement, and the number of questions that were skipped."""
        for skipped in range(_MAX_SKIPPED_IN_A_ROW):
            rows = self._encoder.encode_question(self._corpus, self._corpus.questions[entry], training=True)
            if any(row.spans for row in rows):
                return rows, skipped
            entry = int(rng.integers(len(self)))
        raise UsageError(
            f"{_MAX_SKIPPED_IN_A_ROW} questions in a row had no answer in their passages, such as {self.name(entry)}. "
            "Check data.answers_key."
        )

    def _stack(self, rows: list[Row], skipped: int, shape: RowShape) -> Example:
        padded_rows = rows + [PADDING_ROW] * (self._rows_per_question - len(rows))
        example = jax.tree.map(lambda *arrays: np.stack(arrays), *(row_arrays(row, shape) for row in padded_rows))
        # The count is summed over a batch's rows, so only the question's first row carries it.
        example["skipped"] = np.zeros(self._rows_per_question, np.int32)
        example["skipped"][0] = skipped
        return example
