"""The span losses. Each softmax runs over all passages of a question, whichever devices they are on.

A passage's scores are first summed up in a few numbers, and only those pass between the devices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.errors import UsageError
from jaxtrain.nn.attention import EXCLUDED
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.nn.extremes import largest
from jaxtrain.recipes.reader.model import Reader, Scores
from jaxtrain.trees import Variables


class Summary(NamedTuple):
    """Of passages. The last axis is start, end, joint, select and, where there is a fifth, their sum."""

    everywhere: Array  # (..., 4): the log-sum-exp over the passage.
    answers: Array  # (..., 5): the same over its answers, each start and each end counted once.
    best_answer: Array  # (..., 5): the maximum over them.


def log_sum_exp(x: Array, axis: int) -> Array:
    """Its gradient stays finite if all is `EXCLUDED`, however the compiler rounds."""
    peak = lax.stop_gradient(x.max(axis, keepdims=True))
    peak = jnp.where(peak > EXCLUDED / 2, peak, 0)
    total = jnp.exp(x - peak).sum(axis)
    return jnp.where(total > 0, peak.squeeze(axis) + jnp.log(jnp.where(total > 0, total, 1)), EXCLUDED)


def at_spans(scores: Scores, spans: Array) -> Array:
    """(B, N, 4), for spans (B, N, 2)."""
    rows, (starts, ends) = jnp.arange(len(spans))[:, None], jnp.unstack(spans, axis=-1)
    parts = scores.start[rows, starts], scores.end[rows, ends], scores.joint[rows, starts, ends], scores.select[:, None]
    return jnp.stack(jnp.broadcast_arrays(*parts), -1)


def summarised(scores: Scores, spans: Array, counts: Array) -> Summary:
    everywhere = jnp.stack([log_sum_exp(x.reshape(len(x), -1), 1) for x in scores], -1)
    values, places = at_spans(scores, spans), jnp.arange(spans.shape[1])
    # What each span stands for under each score. A repeat of an earlier one is left out.
    identities = jnp.stack(jnp.broadcast_arrays(spans[..., 0], spans[..., 1], places, 0, places), -1)
    repeated = ((identities[:, :, None] == identities[:, None]) & (places[:, None] > places)[..., None]).any(2)
    values = jnp.concatenate([values, values.sum(-1, keepdims=True)], -1)
    values = jnp.where((places < counts[:, None])[..., None] & ~repeated, values, EXCLUDED)
    return Summary(everywhere, log_sum_exp(values, 1), largest(values, 1))


def span_losses(summary: Summary) -> dict[str, Array]:
    """(Q,), from the summaries (Q, P, ...) of questions' passages. They mean nothing for one without an answer."""
    totals = log_sum_exp(summary.everywhere, 1)
    losses = {"auxiliary": totals[:, 3] - summary.everywhere[:, 0, 3]}
    for name, found in (("marginal", log_sum_exp(summary.answers, 1)), ("hard_em", largest(summary.best_answer, 1))):
        losses |= {name: totals.sum(-1) - found[:, 4], f"{name}_independent": (totals - found[:, :4]).sum(-1)}
    return losses


def hard_em_chance(settings: ConfigDict, step: Array) -> Array:
    return (
        jnp.minimum(step / settings.hard_em_steps, settings.hard_em_chance) if settings.hard_em_steps else jnp.zeros(())
    )


def reader_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    settings, passages = config.loss, config.data.passages
    if config.accumulate > 1 and len(batch["ids"]) % passages:
        raise UsageError(
            f"accumulate={config.accumulate} would split a question's data.passages={passages} between two losses. "
            "To save memory, set model.rematerialise=True or use more devices."
        )
    with evaluation_mode(config.optimizer.frozen):
        scores: Scores = Reader(config).apply(variables, batch, context.keys)  # type: ignore[assignment]
    own = summarised(scores, batch["spans"], batch["span_count"]), batch["gold"] * batch["passage_length"] > 0
    rows = lax.all_gather(own, context.axis, tiled=True) if context.axis else own
    summary, gold = jax.tree.map(lambda x: x.reshape(-1, passages, *x.shape[1:]), rows)

    losses, suffix = span_losses(summary), "_independent" * settings.independent
    hard = jax.random.uniform(context.shared_key) < hard_em_chance(settings, context.step)
    terms = {"loss_span": jnp.where(hard, losses[f"hard_em{suffix}"], losses[f"marginal{suffix}"]).mean()}
    terms |= {"loss_auxiliary": jnp.where(gold[:, 0], losses["auxiliary"], 0).mean()} if settings.auxiliary else {}
    metrics = terms | {"hard_em": hard, "tokens": Average.from_model_output(batch["length"].astype(jnp.float32))}
    return Loss(jnp.stack(list(terms.values())).sum(), metrics)
