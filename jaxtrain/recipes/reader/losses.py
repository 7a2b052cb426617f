"""The span losses. Each softmax runs over all passages of a question, whichever devices they are on.

Each passage's scores are first reduced to a few numbers, and only those are exchanged between the devices.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.errors import UsageError
from jaxtrain.nn.attention import EXCLUDED
from jaxtrain.nn.extremes import select_max_along
from jaxtrain.recipes.reader.model import ModelSettings, Reader, Scores
from jaxtrain.trees import Variables

# The last axis of a `PassageSummary` holds the scores of start, end, joint and select, and then their sum.
_SELECT = 3
_SUM = 4


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` section, and the other settings that the loss depends on."""

    independent: bool
    auxiliary: bool
    hard_em_steps: int
    hard_em_chance: float
    passages: int
    accumulate: int
    model: ModelSettings

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.loss,
            passages=config.data.passages,
            accumulate=config.accumulate,
            model=ModelSettings.from_config(config),
        )

    def hard_em_chance_at(self, step: Array) -> Array:
        """Returns the probability that a step uses hard EM instead of the marginal likelihood."""
        if not self.hard_em_steps:
            return jnp.zeros(())
        return jnp.minimum(step / self.hard_em_steps, self.hard_em_chance)


class PassageSummary(NamedTuple):
    """All that the losses need of each passage's scores."""

    log_normalisers: Array  # (..., 4): the log-sum-exp of each score over the whole passage.
    answer_totals: Array  # (..., 5): the log-sum-exp over the passage's answers, with each start and end counted once.
    answer_maxima: Array  # (..., 5): the maximum over the passage's answers.


def masked_logsumexp(x: Array, axis: int) -> Array:
    """Returns a log-sum-exp whose gradient stays finite if every entry is `EXCLUDED`, however the compiler rounds."""
    peak = lax.stop_gradient(x.max(axis, keepdims=True))
    peak = jnp.where(peak > EXCLUDED / 2, peak, 0)
    total = jnp.exp(x - peak).sum(axis)
    return jnp.where(total > 0, peak.squeeze(axis) + jnp.log(jnp.where(total > 0, total, 1)), EXCLUDED)


def gather_span_scores(scores: Scores, spans: Array) -> Array:
    """Returns the four scores (B, N, 4) of the spans (B, N, 2)."""
    rows = jnp.arange(len(spans))[:, None]
    starts, ends = jnp.unstack(spans, axis=-1)
    parts = scores.start[rows, starts], scores.end[rows, ends], scores.joint[rows, starts, ends], scores.select[:, None]
    return jnp.stack(jnp.broadcast_arrays(*parts), -1)


def summarise_passages(scores: Scores, spans: Array, span_counts: Array) -> PassageSummary:
    """Reduces each passage's scores, given its answer spans (B, N, 2), of which the first `span_counts` (B,) count."""
    log_normalisers = jnp.stack([masked_logsumexp(score.reshape(len(score), -1), 1) for score in scores], -1)
    span_scores = gather_span_scores(scores, spans)
    indices = jnp.arange(spans.shape[1])
    is_duplicate = _find_duplicates(spans, indices)
    span_scores = jnp.concatenate([span_scores, span_scores.sum(-1, keepdims=True)], -1)
    is_answer = (indices < span_counts[:, None])[..., None]
    span_scores = jnp.where(is_answer & ~is_duplicate, span_scores, EXCLUDED)
    return PassageSummary(log_normalisers, masked_logsumexp(span_scores, 1), select_max_along(span_scores, 1))


def _find_duplicates(spans: Array, indices: Array) -> Array:
    """Returns (B, N, 5): whether a span's score is the same logit as an earlier span's, which must count only once.

    Spans may share a start or an end, and all of them share the passage. Each has its own joint score and sum.
    """
    logit_ids = jnp.stack(jnp.broadcast_arrays(spans[..., 0], spans[..., 1], indices, 0, indices), -1)
    is_same_logit = logit_ids[:, :, None] == logit_ids[:, None]
    is_earlier = indices[:, None] > indices
    return (is_same_logit & is_earlier[..., None]).any(2)


def span_losses(summary: PassageSummary) -> dict[str, Array]:
    """Returns every variant of the loss (Q,), from the summaries (Q, P, ...) of Q questions with P passages each.

    `marginal` sums the probabilities of all answer spans, and `hard_em` takes the likeliest. Their `_independent` forms
    do so for each of the four scores separately. `auxiliary` is the loss of selecting the first passage. The values
    are meaningless for a question without an answer.
    """
    log_normalisers = masked_logsumexp(summary.log_normalisers, 1)
    losses = {"auxiliary": log_normalisers[:, _SELECT] - summary.log_normalisers[:, 0, _SELECT]}
    answer_scores = {
        "marginal": masked_logsumexp(summary.answer_totals, 1),
        "hard_em": select_max_along(summary.answer_maxima, 1),
    }
    for name, scores in answer_scores.items():
        losses[name] = log_normalisers.sum(-1) - scores[:, _SUM]
        losses[f"{name}_independent"] = (log_normalisers - scores[:, :_SUM]).sum(-1)
    return losses


def reader_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    if settings.accumulate > 1 and len(batch["ids"]) % settings.passages:
        raise UsageError(
            f"accumulate={settings.accumulate} would split a question's data.passages={settings.passages} between two "
            "losses. To save memory, set model.rematerialise=True or use more devices."
        )
    scores: Scores = Reader(settings.model).apply(variables, batch, context.keys)  # type: ignore[assignment]
    summary = summarise_passages(scores, batch["spans"], batch["span_count"])
    is_gold = batch["gold"] * batch["passage_length"] > 0  # An empty passage cannot be selected, even if it is gold.
    if context.axis:
        summary, is_gold = lax.all_gather((summary, is_gold), context.axis, tiled=True)

    def group_by_question(rows: Array) -> Array:
        return rows.reshape(-1, settings.passages, *rows.shape[1:])

    summary = jax.tree.map(group_by_question, summary)
    is_gold = group_by_question(is_gold)
    losses = span_losses(summary)
    suffix = "_independent" if settings.independent else ""
    uses_hard_em = jax.random.uniform(context.shared_key) < settings.hard_em_chance_at(context.step)
    terms = {"loss_span": jnp.where(uses_hard_em, losses[f"hard_em{suffix}"], losses[f"marginal{suffix}"]).mean()}
    if settings.auxiliary:
        terms["loss_auxiliary"] = jnp.where(is_gold[:, 0], losses["auxiliary"], 0).mean()
    mean_tokens = Average.from_model_output(batch["length"].astype(jnp.float32))
    total = jnp.stack(list(terms.values())).sum()
    return Loss(total, terms | {"hard_em": uses_hard_em, "tokens": mean_tokens})
