"""The training loss. Each term's mean over the devices is its sum over all images, divided by all of its targets."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss, Terms
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.nn.extremes import larger, smaller
from jaxtrain.recipes.track.heads import Outputs, gathered, loss_weights, metres
from jaxtrain.recipes.track.model import CenterTrack, last_shared_kernel
from jaxtrain.trees import Variables

_SUREST = 1e-4


def terms_of(config: ConfigDict) -> Terms:
    padnet = config.model.padnet
    stages = {"": 1.0} | ({"_inter": padnet.first_stage_weight} if padnet.enabled else {})
    return Terms([f"loss_{head}" for head in loss_weights(config)], last_shared_kernel(config.model), stages)


def tracking_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    model = CenterTrack(config, context.axis if config.model.shared_bn else None)
    with evaluation_mode(config.optimizer.frozen):
        stages, mutable = model.apply(variables, batch, mutable=["batch_stats"])
    return weighted(config, stages, batch, context.axis)._replace(mutable=mutable)


def weighted(config: ConfigDict, stages: list[Outputs], batch: Batch, axis: str | None = None) -> Loss:
    weights, factors, total = loss_weights(config), terms_of(config).stages, jnp.zeros(())
    metrics: dict[str, Any] = {}
    for (suffix, factor), outputs in zip(factors.items(), stages[::-1], strict=True):
        terms = loss_terms(outputs, batch, weights, config.loss.rot_over_all_slots, axis)
        own = sum(weights[head] * term for head, term in terms.items())
        metrics |= {f"loss_{head}{suffix}": term for head, term in terms.items()}
        metrics |= {f"total{suffix}": own} if len(stages) > 1 else {}
        total += factor * own
    return Loss(total, metrics)


def loss_terms(
    outputs: Outputs, batch: Batch, heads: Collection[str], all_slots: bool = False, axis: str | None = None
) -> dict[str, Array]:
    """Unweighted, by head."""
    values, terms = outputs.at(batch["ind"]), {}
    values |= {"hp_offset": outputs.at(batch["hp_ind"])["hp_offset"]} if "hp_offset" in heads else {}
    for head in heads:
        target = head.removesuffix("_sec")
        if head == "hm":
            of_map = partial(_focal, batch["ind"], batch["cat"], axis=axis)
            names = [name for name in ("hm", "hm_old", "hm_new") if name in outputs.maps]
            masks = [batch["mask" if name == "hm" else f"{name}_mask"] for name in names]
            parts = [of_map(mask, outputs.maps[name], batch[name]) for name, mask in zip(names, masks, strict=True)]
            terms[head] = jnp.stack(parts).sum()
        elif head == "hm_hp":
            terms[head] = _focal(
                batch["hp_ind"], batch["joint"], batch["hm_hp_mask"], outputs.maps[head], batch[head], axis
            )
        elif target == "rot":
            terms[head] = _bins(values[head], batch, all_slots, axis)
        else:
            mask, value = batch[f"{target}_mask"], metres(values[head]) if target == "dep" else values[head]
            binary = head == "nuscenes_att"
            errors = optax.sigmoid_binary_cross_entropy(value, batch[target]) if binary else abs(value - batch[target])
            terms[head] = (mask * errors).sum() / _count(mask, axis, least=0, more=1e-4)
    return terms


def _count(mask: Array, axis: str | None, least: float = 1, more: float = 0) -> Array:
    """This device's equal share of a divisor that is taken over all of them."""
    count, devices = (lax.psum(mask.sum(), axis), lax.axis_size(axis)) if axis else (mask.sum(), 1)
    return (jnp.maximum(count, least) + more) / devices


def _focal(cells: Array, channels: Array, mask: Array, logits: Array, target: Array, axis: str | None) -> Array:
    def probability(x: Array) -> Array:
        return smaller(larger(jax.nn.sigmoid(x), _SUREST), 1 - _SUREST)

    everywhere = probability(logits)
    at_objects = probability(jnp.take_along_axis(gathered(logits, cells), channels[..., None], 2)[..., 0])
    negatives = (1 - target) ** 4 * everywhere**2 * jnp.log1p(-everywhere)
    return -((mask * (1 - at_objects) ** 2 * jnp.log(at_objects)).sum() + negatives.sum()) / _count(mask, axis)


def _bins(values: Array, batch: Batch, all_slots: bool, axis: str | None) -> Array:
    bins, real, total = values.reshape(*values.shape[:2], 2, 4), batch["rot_mask"], jnp.zeros(())
    counted = jnp.ones_like(real) if all_slots else real
    for index in (0, 1):
        inside, offsets = batch["rotbin"][..., index], batch["rotres"][..., index]
        entropy = optax.softmax_cross_entropy_with_integer_labels(real[..., None] * bins[..., index, :2], inside)
        errors = optax.huber_loss(bins[..., index, 2:], jnp.stack([jnp.sin(offsets), jnp.cos(offsets)], -1)).sum(-1)
        total += (counted * entropy).sum() / _count(counted, axis) + (inside * errors).sum() / _count(inside, axis)
    return total
