"""Finds each question's best spans. Passages are scored in batches, and then normalised over their question."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict
from scipy.special import logsumexp

from jaxtrain.config.settings import settings_from
from jaxtrain.data.ahead import prefetch
from jaxtrain.data.ragged import batches_by, pad_batch
from jaxtrain.nn.attention import EXCLUDED
from jaxtrain.recipes.reader.encoding import Row, RowEncoder, RowShape, row_arrays, word_indices
from jaxtrain.recipes.reader.losses import gather_span_scores, summarise_passages
from jaxtrain.recipes.reader.model import ModelSettings, Reader, Scores
from jaxtrain.recipes.reader.questions import Corpus, Question
from jaxtrain.trees import Variables

_ROWS_PER_CHUNK = 2048  # About this many rows are tokenised at once, and then batched by their padded shape.


@dataclass(frozen=True)
class InferenceSettings:
    """The keys of the config's `test` section that decide which spans are found, and the network's settings."""

    top_k: int
    max_words: int
    batch_size: int
    model: ModelSettings


class ScoredSpan(NamedTuple):
    row: Row
    start: int
    end: int
    score: float  # The sum of the four log-probabilities, each normalised over all of the question's passages.

    @property
    def text(self) -> str:
        return self.row.span_text(self.start, self.end)


class Prediction(NamedTuple):
    question: Question
    best_spans: list[ScoredSpan]  # At most `test.top_k`, best first.
    answer_spans: list[ScoredSpan]  # The spans that match the reference answers.


class _RowOutput(NamedTuple):
    """The unnormalised scores of one row or, with a further first axis, of a batch of rows."""

    log_normalisers: Any  # (4,)
    top_spans: Any  # (K, 2)
    top_scores: Any  # (K,)
    answer_scores: Any  # (N,), for the row's padded answer spans.


def _score_rows(settings: InferenceSettings, variables: Variables, rows: Mapping[str, Array]) -> _RowOutput:
    scores: Scores = Reader(settings.model).apply(variables, rows)  # type: ignore[assignment]
    span_sums = scores.span_sums()
    if settings.max_words:
        word_distances = rows["words"][:, None] - rows["words"][..., None]
        span_sums = jnp.where(word_distances < settings.max_words, span_sums, EXCLUDED)
    row_count, length, _ = span_sums.shape
    top_scores, flat_indices = lax.top_k(span_sums.reshape(row_count, -1), min(settings.top_k, length * length))
    return _RowOutput(
        log_normalisers=summarise_passages(scores, rows["spans"], rows["span_count"]).log_normalisers,
        top_spans=jnp.stack(jnp.divmod(flat_indices, length), -1),
        top_scores=top_scores,
        answer_scores=gather_span_scores(scores, rows["spans"]).sum(-1),
    )


class SpanPredictor:
    """The compiled reader in inference mode."""

    def __init__(self, config: ConfigDict):
        self._config = config
        self._settings = settings_from(InferenceSettings, config.test, model=ModelSettings.from_config(config))
        self._score_rows = jax.jit(partial(_score_rows, self._settings))

    def __call__(self, variables: Variables, corpus: Corpus, questions: Sequence[Question]) -> Iterator[Prediction]:
        """Yields a prediction for each of the questions, in their order."""
        # The encoder is not built in `__init__`, where the config may not have its tokenizer yet.
        encoder = RowEncoder(self._config)
        variables = jax.device_put(variables)
        chunk_size = max(_ROWS_PER_CHUNK // self._config.data.passages, 1)

        def encode_chunk(start: int) -> list[tuple[Question, list[Row]]]:
            chunk = questions[start : start + chunk_size]
            return [(question, encoder.encode_question(corpus, question, training=False)) for question in chunk]

        for chunk in prefetch(map(encode_chunk, range(0, len(questions), chunk_size))):
            all_rows = [row for _, rows in chunk for row in rows]
            outputs = iter(self._score_by_shape(variables, encoder, all_rows))
            for question, rows in chunk:
                yield self._merge_rows(question, rows, [next(outputs) for _ in rows])

    def _score_by_shape(self, variables: Variables, encoder: RowEncoder, rows: list[Row]) -> list[_RowOutput]:
        """Scores the rows in batches of one padded shape, and returns the outputs in the rows' order."""
        shapes = [encoder.padded_shape([row]) for row in rows]
        outputs: dict[int, _RowOutput] = {}
        for indices in batches_by(range(len(rows)), shapes.__getitem__, self._settings.batch_size):
            inputs = self._stack_inputs([rows[index] for index in indices], shapes[indices[0]])
            batch_output = jax.device_get(self._score_rows(variables, inputs))
            for position, index in enumerate(indices):
                outputs[index] = _RowOutput(*(values[position] for values in batch_output))
        return [outputs[index] for index in range(len(rows))]

    def _stack_inputs(self, rows: list[Row], shape: RowShape) -> dict[str, np.ndarray]:
        inputs = [row_arrays(row, shape) | {"words": word_indices(row, shape.tokens - 1)} for row in rows]
        return jax.tree.map(lambda *arrays: pad_batch(np.stack(arrays), self._settings.batch_size), *inputs)

    def _merge_rows(self, question: Question, rows: list[Row], outputs: list[_RowOutput]) -> Prediction:
        """Normalises the scores over all of a question's passages, and keeps the best spans."""
        if not rows:
            return Prediction(question, [], [])
        log_normaliser = float(logsumexp([output.log_normalisers for output in outputs], 0).sum())
        best_spans = []
        answer_spans = []
        for row, output in zip(rows, outputs, strict=True):
            for (start, end), score in zip(output.top_spans.tolist(), output.top_scores.tolist(), strict=True):
                if score > EXCLUDED / 2:
                    best_spans.append(ScoredSpan(row, start, end, score - log_normaliser))
            for (start, end), score in zip(row.spans, output.answer_scores.tolist(), strict=False):
                answer_spans.append(ScoredSpan(row, start, end, score - log_normaliser))
        best_spans.sort(key=lambda span: -span.score)
        return Prediction(question, best_spans[: self._settings.top_k], answer_spans)
