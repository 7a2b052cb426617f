"""The teacher's supervised loss, and the student's photometric and distillation losses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.liteflownet import LiteFlowNet
from jaxtrain.nn.resize import pad_to_multiple
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.flow.model import PAIRINGS, ModelSettings, build_network, estimate_flows
from jaxtrain.trees import Variables

STUDENT_PAIRINGS = {"image": PAIRINGS, "image_ss": ("ss",), "flow_only": PAIRINGS}  # By `loss.name`.


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` section."""

    name: str
    masked_target: bool


def supervised_loss(model: ModelSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    """Returns the multi-scale end-point error, in full-size pixels. Each coarser level has half the weight."""
    frames = jnp.unstack(batch["sharp"] / 255, axis=1)
    flow_pyramid: Any = build_network(model).apply(variables, frames, [(0, 1)], method=LiteFlowNet.by_level)
    true_flow = pad_to_multiple(batch["flow"], model.shape.multiple)
    errors = {}
    for level, flow in enumerate(flow_pyramid, model.shape.finest):
        stride = 2 ** (level - 1)
        target = nn.avg_pool(true_flow, (stride, stride), (stride, stride))
        errors[f"epe_level{level}"] = jnp.sqrt(((flow - target) ** 2).sum(-1) + 1e-6).mean()
    weighted_errors = [error / 2**index for index, error in enumerate(errors.values())]
    return Loss(jnp.stack(weighted_errors).sum(), errors)


def student_loss(
    model: ModelSettings, settings: LossSettings, variables: Variables, batch: Batch, context: Context
) -> Loss:
    """Returns the sum of the student's terms or, for PVDNet's photometric loss, their mean over the pairings."""
    student_flows = estimate_flows(model, variables, batch, STUDENT_PAIRINGS[settings.name])
    teacher_flow = estimate_flows(model, variables["frozen"]["teacher"], batch, ["ss"])["ss"]
    terms = student_terms(settings, student_flows, teacher_flow, batch["sharp"] / 255, context.axis)
    takes_mean = settings.masked_target and settings.name != "flow_only"
    divisor = len(student_flows) if takes_mean else 1
    return Loss(jnp.stack(list(terms.values())).sum() / divisor, terms)


def student_terms(
    settings: LossSettings,
    student_flows: Mapping[str, Array],
    teacher_flow: Array,
    sharp: Array,
    axis: str | None = None,
) -> dict[str, Array]:
    """Returns the student's loss terms by metric name.

    Flows are (B, H, W, 2). The photometric terms always warp the `sharp` frames, (B, 2, H, W, 3) in [0, 1], even where
    the flow was estimated from blurry ones.
    """
    if settings.name == "flow_only":
        return {f"distill_{pairing}": ((flow - teacher_flow) ** 2).mean() for pairing, flow in student_flows.items()}

    current, previous = jnp.unstack(sharp, axis=1)
    terms = {}
    for pairing, flow in student_flows.items():
        warped, mask = warp(previous, flow)
        if settings.masked_target:
            mask = lax.stop_gradient(mask)
            squared_errors = (warped - current * mask) ** 2
        else:
            squared_errors = (warped * mask - current) ** 2
            _, teacher_mask = warp(previous, teacher_flow)
            terms[f"mask_{pairing}"] = ((mask - teacher_mask) ** 2).mean()
        valid_fraction = mask.mean()
        if axis:
            valid_fraction = lax.pmean(valid_fraction, axis)
        terms[f"photo_{pairing}"] = squared_errors.mean() / jnp.maximum(valid_fraction, 1e-6)
    return terms
