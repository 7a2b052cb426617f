"""Reading all of a question's passages, a few at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict
from scipy.special import logsumexp

from jaxtrain.data.ahead import ahead
from jaxtrain.data.ragged import batches_by, filled
from jaxtrain.nn.attention import EXCLUDED
from jaxtrain.recipes.reader import losses
from jaxtrain.recipes.reader.corpus import Corpus, Question
from jaxtrain.recipes.reader.encoding import Encoder, Row, as_arrays, word_numbers
from jaxtrain.recipes.reader.model import Reader
from jaxtrain.trees import Variables

_ROWS_AT_ONCE = 2048  # That are sorted into batches by their lengths.


class Answer(NamedTuple):
    row: Row
    start: int
    end: int
    score: float  # The sum of four log-probabilities.

    @property
    def text(self) -> str:
        return self.row.text(self.start, self.end)


class Reading(NamedTuple):
    question: Question
    best: list[Answer]  # The best first.
    true: list[Answer]  # The spans that match its answers.


class Extractor:
    def __init__(self, config: ConfigDict):
        self._config, self._forward = config, jax.jit(self._of_rows)

    def _of_rows(self, variables: Variables, rows: Mapping[str, Array]) -> dict[str, Array]:
        scores: Any = Reader(self._config).apply(variables, rows)
        sums, test = scores.of_spans(), self._config.test
        if test.max_words:
            sums = jnp.where(rows["words"][:, None] - rows["words"][..., None] < test.max_words, sums, EXCLUDED)
        best, places = lax.top_k(sums.reshape(len(sums), -1), min(test.top_k, sums[0].size))
        totals = losses.summarised(scores, rows["spans"], rows["span_count"]).everywhere
        spans = jnp.stack(jnp.divmod(places, sums.shape[1]), -1)
        return {"totals": totals, "best": best, "spans": spans, "true": losses.at_spans(scores, rows["spans"]).sum(-1)}

    def __call__(self, variables: Variables, corpus: Corpus, questions: Sequence[Question]) -> Iterator[Reading]:
        """In their order."""
        encoder, variables, size = Encoder(self._config), jax.device_put(variables), self._config.test.batch_size
        count = max(_ROWS_AT_ONCE // self._config.data.passages, 1)
        groups = (questions[first : first + count] for first in range(0, len(questions), count))
        for group in ahead([(x, encoder.rows(corpus, x, training=False)) for x in group] for group in groups):
            outputs: dict[int, dict[str, np.ndarray]] = {}
            every = ((row, encoder.shape_of([row])) for _, rows in group for row in rows)
            for batch in batches_by(every, lambda pair: pair[1], size):
                arrays = (as_arrays(row, shape) | {"words": word_numbers(row, shape[0] - 1)} for row, shape in batch)
                found = jax.device_get(
                    self._forward(variables, jax.tree.map(lambda *x: filled(np.stack(x), size), *arrays))
                )
                outputs |= {
                    id(row): {name: x[place] for name, x in found.items()} for place, (row, _) in enumerate(batch)
                }
            yield from (self._merged(question, rows, [outputs[id(row)] for row in rows]) for question, rows in group)

    def _merged(self, question: Question, rows: list[Row], outputs: list[dict[str, np.ndarray]]) -> Reading:
        total, best, true = float(logsumexp([x["totals"] for x in outputs], 0).sum()) if rows else 0, [], []
        for row, own in zip(rows, outputs, strict=True):
            found = zip(own["spans"].tolist(), own["best"].tolist(), strict=True)
            best += [Answer(row, start, end, x - total) for (start, end), x in found if x > EXCLUDED / 2]
            true += [Answer(row, *span, x - total) for span, x in zip(row.spans, own["true"].tolist(), strict=False)]
        return Reading(question, sorted(best, key=lambda answer: -answer.score)[: self._config.test.top_k], true)
