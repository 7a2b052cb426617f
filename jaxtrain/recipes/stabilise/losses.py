"""The terms of both stages. A sample has two times, t - 1 and t, and all terms but `temporal` are summed over them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.nn.liteflownet import LiteFlowNet, Shape
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.stabilise import spline
from jaxtrain.recipes.stabilise.data import AGES
from jaxtrain.recipes.stabilise.model import HISTORY, StabNet, encoded
from jaxtrain.trees import Variables

_HISTORIES = np.array([[AGES.index(age + earlier) for age in HISTORY] for earlier in (1, 0)])


class Outputs(NamedTuple):
    """Each has 2 * B rows: a sample's two times, one after the other. Images are in [0, 1]."""

    offsets: Array
    shaky: Array
    stable: Array
    images: Array
    masks: Array


def enabled_terms(config: ConfigDict) -> dict[str, float]:
    return {name: weight for name, weight in config.loss.weights.items() if weight}


def network_input(batch: Batch) -> Array:
    """(2 * B, 7, H, W, 3)."""
    history = batch["stable"][:, _HISTORIES] * batch["border"][:, None, None, :, :, None]
    return lax.collapse(jnp.concatenate([history, batch["shaky"][:, :, None]], 2), 0, 2)


def outputs_of(offsets: Array, batch: Batch) -> Outputs:
    shaky, stable = (lax.collapse(x, 0, 2) / 255 for x in (batch["shaky"], batch["stable"][:, -2:]))
    return Outputs(offsets, shaky, stable, *spline.transformed(shaky, offsets))


def masked_error(first: Array, second: Array, masks: Array) -> Array:
    return (((masks * (first - second)) ** 2).mean((1, 2, 3)) / jnp.maximum(masks.mean((1, 2, 3)), 1e-6)).mean()


def temporal(outputs: Outputs, flow: Array) -> Array:
    """`flow` (B, H, W, 2) is the stable video's, on the earlier frame."""
    later = warp(jnp.concatenate([outputs.images, outputs.masks], -1)[1::2], flow)[0]
    return masked_error(later[..., :3], outputs.images[::2], later[..., 3:] * outputs.masks[::2])


def match_error(offsets: Array, matches: Array, real: Array) -> Array:
    """matches: (B, N, 4), each a shaky and then a stable point; real: (B, N), false for padding."""
    squared = ((spline.mapped(offsets, matches[..., 2:]) - matches[..., :2]) ** 2).sum(-1)
    return ((squared * real).sum(1) / jnp.maximum(real.sum(1), 1)).mean()


def distortion(offsets: Array) -> Array:
    """Zero as long as every cell stays a square."""
    points = ((spline.CONTROL_POINTS + offsets + 1) / 2).reshape(-1, spline.SIDE, spline.SIDE, 2)
    clockwise = jnp.stack([points[:, :-1, :-1], points[:, :-1, 1:], points[:, 1:, 1:], points[:, 1:, :-1]])
    onward, back = (jnp.roll(clockwise, shift, 0) - clockwise for shift in (-1, 1))
    return ((onward - back[..., ::-1] * np.array([1, -1])) ** 2).sum(-1).mean()


def correlation(first: Array, second: Array) -> Array:
    """Two maps (B, h, w, C) -> (B, h * w, h * w) in [0, 1]."""

    def unit(x: Array, axis: int) -> Array:
        return x * lax.rsqrt((x**2).sum(axis, keepdims=True) + 1e-12)

    first, second = (unit(lax.collapse(x, 1, 3), 2) for x in (first, second))
    products = unit(jnp.maximum(first @ second.mT, 0), 1)
    above = products - products.min((1, 2), keepdims=True)
    return above / jnp.maximum(above.max((1, 2), keepdims=True), 1e-6)


def correlations(config: ConfigDict, variables: Variables, outputs: Outputs) -> tuple[Array, Array]:
    """With the stable frame: of the output, and of the stable frame under the output's mask."""
    encode = partial(encoded, config, variables)
    stable = encode(outputs.stable)
    return correlation(encode(outputs.images), stable), correlation(encode(outputs.stable * outputs.masks), stable)


def stable_flow(config: ConfigDict, variables: Variables, batch: Batch) -> Array:
    if not config.flow.weights:
        return batch["flow"]
    network = LiteFlowNet(Shape(**config.flow.model), compute_dtype(config.precision))
    found: Any = network.apply(variables["frozen"]["flow"], batch["stable"][:, -2] / 255, batch["stable"][:, -1] / 255)
    return jnp.where(batch["has_flow"][:, None, None, None], batch["flow"], found)


def terms_of(config: ConfigDict, variables: Variables, batch: Batch, offsets: Array) -> Loss:
    x = outputs_of(offsets, batch)
    by_name: dict[str, Callable[[], Array]] = {
        "identity_image": lambda: 2 * ((x.images - x.shaky) ** 2).mean(),
        "identity_param": lambda: 2 * (offsets**2).mean(),
        "image": lambda: 2 * masked_error(x.images, x.stable, x.masks),
        "identity": lambda: 2 * jnp.abs(offsets).mean(),
        "temporal": lambda: temporal(x, stable_flow(config, variables, batch)),
        "surf": lambda: 2 * match_error(offsets, *(lax.collapse(batch[key], 0, 2) for key in ("matches", "matched"))),
        "distortion": lambda: 2 * distortion(offsets),
        "cor": lambda: 2 * (jnp.subtract(*correlations(config, variables, x)) ** 2).mean(),
    }
    terms = {name: by_name[name]() for name in enabled_terms(config)}
    total = jnp.stack([config.loss.weights[name] * term for name, term in terms.items()]).sum()
    return Loss(total, {f"loss_{name}": term for name, term in terms.items()})


def training_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    own = {name: variables[name] for name in ("params", "batch_stats")}
    with evaluation_mode(config.optimizer.frozen):
        offsets, mutable = StabNet(config, context.axis).apply(own, network_input(batch), mutable=["batch_stats"])
    return terms_of(config, variables, batch, offsets)._replace(mutable=mutable)
