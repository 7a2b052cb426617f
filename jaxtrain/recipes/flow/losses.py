"""The teacher's loss against true flow, and the student's three against images and the teacher."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.liteflownet import LiteFlowNet
from jaxtrain.nn.resize import padded_to_multiple
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.flow.model import PAIRINGS, flows, network
from jaxtrain.trees import Variables

STUDENT_PAIRINGS = {"image": PAIRINGS, "image_ss": ("ss",), "flow_only": PAIRINGS}


def supervised_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    """The end-point error at each level, in pixels of the full size. A level counts half as much as the next finer."""
    model, frames = network(config), jnp.unstack(batch["sharp"] / 255, axis=1)
    by_level: Any = model.apply(variables, frames, [(0, 1)], method=LiteFlowNet.by_level)
    truth, errors = padded_to_multiple(batch["flow"], model.shape.multiple), {}
    for level, flow in enumerate(by_level, config.model.finest):
        cell = (2 ** (level - 1),) * 2
        errors[f"epe_level{level}"] = jnp.sqrt(((flow - nn.avg_pool(truth, cell, cell)) ** 2).sum(-1) + 1e-6).mean()
    return Loss(jnp.stack([error / 2**rank for rank, error in enumerate(errors.values())]).sum(), errors)


def student_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    found = flows(config, variables, batch, STUDENT_PAIRINGS[config.loss.name])
    teachers = flows(config, variables["frozen"]["teacher"], batch, ["ss"])["ss"]
    terms = student_terms(config.loss, found, teachers, batch["sharp"] / 255, context.axis)
    averaged = config.loss.masked_target and config.loss.name != "flow_only"
    return Loss(jnp.stack(list(terms.values())).sum() / (len(found) if averaged else 1), terms)


def student_terms(
    settings: ConfigDict, found: Mapping[str, Array], teachers: Array, sharp: Array, axis: str | None = None
) -> dict[str, Array]:
    """Flows are (B, H, W, 2), and the sharp frames (B, 2, H, W, 3) in [0, 1]. It is they that are warped."""
    if settings.name == "flow_only":
        return {f"distill_{pairing}": ((flow - teachers) ** 2).mean() for pairing, flow in found.items()}
    (current, previous), terms = jnp.unstack(sharp, axis=1), {}
    for pairing, flow in found.items():
        warped, mask = warp(previous, flow)
        if settings.masked_target:
            mask = lax.stop_gradient(mask)
            errors = (warped - current * mask) ** 2
        else:
            errors = (warped * mask - current) ** 2
            terms[f"mask_{pairing}"] = ((mask - warp(previous, teachers)[1]) ** 2).mean()
        valid = lax.pmean(mask.mean(), axis) if axis else mask.mean()
        terms[f"photo_{pairing}"] = errors.mean() / jnp.maximum(valid, 1e-6)
    return terms
