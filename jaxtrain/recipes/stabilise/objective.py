"""The training loss of a batch, in both stages.

Each sample has two times, t - 1 and t, which become consecutive rows of arrays with 2 * B rows.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.liteflownet import FlowNetSettings, LiteFlowNet
from jaxtrain.recipes.stabilise import losses, spline
from jaxtrain.recipes.stabilise.data import STABLE_AGES
from jaxtrain.recipes.stabilise.model import HISTORY, ModelSettings, StabNet, encode_images, stabnet_variables
from jaxtrain.trees import Variables

# (2, 6): where the histories of t - 1 and of t are among a sample's stable frames.
_HISTORY_INDICES = np.array([[STABLE_AGES.index(age + delay) for age in HISTORY] for delay in (1, 0)])


@dataclass(frozen=True)
class LossSettings:
    """What the loss depends on."""

    model: ModelSettings
    weights: Mapping[str, float]  # Only the terms whose weight is not 0, in alphabetical order.
    flow_shape: FlowNetSettings | None  # None if there is no frozen flow network.

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(
            model=ModelSettings.from_config(config),
            weights={name: weight for name, weight in config.loss.weights.items() if weight},
            flow_shape=FlowNetSettings(**config.flow.model) if config.flow.weights else None,
        )


class WarpedBatch(NamedTuple):
    """A batch's frames before and after the warp. Each is (2 * B, H, W, C) in [0, 1]."""

    shaky: Array
    stable: Array
    outputs: Array
    masks: Array  # 1 where the output comes from inside the shaky frame.


def training_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    network = StabNet(settings.model, context.axis)
    offsets, mutable = network.apply(stabnet_variables(variables), network_input(batch), mutable=["batch_stats"])
    return loss_from_offsets(settings, variables, batch, offsets)._replace(mutable=mutable)


def loss_from_offsets(settings: LossSettings, variables: Variables, batch: Batch, offsets: Array) -> Loss:
    """Returns the weighted sum of the enabled terms for offsets (2 * B, 25, 2), with the terms as metrics."""
    warped = warp_batch(offsets, batch)

    def match_term() -> Array:
        return losses.match_loss(offsets, lax.collapse(batch["matches"], 0, 2), lax.collapse(batch["matched"], 0, 2))

    def correlation_term() -> Array:
        actual, target = feature_correlations(settings.model, variables, warped)
        return (jnp.subtract(actual, target) ** 2).mean()

    # These are functions so that a disabled term is never traced. A factor of 2 turns the mean over a sample's two
    # times into their sum.
    term_functions: dict[str, Callable[[], Array]] = {
        "identity_image": lambda: 2 * ((warped.outputs - warped.shaky) ** 2).mean(),
        "identity_param": lambda: 2 * (offsets**2).mean(),
        "image": lambda: 2 * losses.masked_mse(warped.outputs, warped.stable, warped.masks),
        "identity": lambda: 2 * jnp.abs(offsets).mean(),
        "temporal": lambda: losses.temporal_loss(warped.outputs, warped.masks, stable_flow(settings, variables, batch)),
        "surf": lambda: 2 * match_term(),
        "distortion": lambda: 2 * losses.distortion_loss(offsets),
        "cor": lambda: 2 * correlation_term(),
    }
    terms = {name: term_functions[name]() for name in settings.weights}
    total = jnp.stack([settings.weights[name] * term for name, term in terms.items()]).sum()
    return Loss(total, {f"loss_{name}": term for name, term in terms.items()})


def network_input(batch: Batch) -> Array:
    """Returns (2 * B, 7, H, W, 3) in 0..255: each time's true history with its black margin, and its shaky frame."""
    history = batch["stable"][:, _HISTORY_INDICES] * batch["border"][:, None, None, :, :, None]
    frames = jnp.concatenate([history, batch["shaky"][:, :, None]], 2)
    return lax.collapse(frames, 0, 2)


def warp_batch(offsets: Array, batch: Batch) -> WarpedBatch:
    targets = batch["stable"][:, -2:]
    shaky = lax.collapse(batch["shaky"], 0, 2) / 255
    stable = lax.collapse(targets, 0, 2) / 255
    outputs, masks = spline.warp_images(shaky, offsets)
    return WarpedBatch(shaky, stable, outputs, masks)


def feature_correlations(model: ModelSettings, variables: Variables, warped: WarpedBatch) -> tuple[Array, Array]:
    """Returns the output's correlation with the stable frame, and its target: that of the masked stable frame."""
    encode = partial(encode_images, model, variables)
    stable_features = encode(warped.stable)
    actual = losses.feature_correlation(encode(warped.outputs), stable_features)
    target = losses.feature_correlation(encode(warped.stable * warped.masks), stable_features)
    return actual, target


def stable_flow(settings: LossSettings, variables: Variables, batch: Batch) -> Array:
    """Returns the stable video's flow (B, H, W, 2) from t - 1 to t. A flow network fills in what the batch lacks."""
    if settings.flow_shape is None:
        return batch["flow"]
    network = LiteFlowNet(settings.flow_shape, compute_dtype(settings.model.precision))
    earlier = batch["stable"][:, -2] / 255
    later = batch["stable"][:, -1] / 255
    estimated_flow: Any = network.apply(variables["frozen"]["flow"], earlier, later)
    return jnp.where(batch["has_flow"][:, None, None, None], batch["flow"], estimated_flow)
