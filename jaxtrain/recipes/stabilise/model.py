"""StabNet, which regresses the offsets of a spline's control points, and the frozen encoder of the `cor` term."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import leaky_relu
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.nn.layers import TORCH_DEFAULT, Linear, exact_products
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.recipes.stabilise.spline import GRID_SIDE
from jaxtrain.trees import Variables

HISTORY = (32, 16, 8, 4, 2, 1)  # The ages, in frames, of the steady frames that the network sees.


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` section, with the `cor` term's encoder and the precision."""

    name: str
    hidden: tuple[int, ...]
    differences: bool
    gain: float
    start_neutral: bool
    has_encoder: bool
    encoder_name: str
    precision: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.model,
            has_encoder=bool(config.loss.weights.cor),
            encoder_name=config.loss.encoder.name,
            precision=config.precision,
        )


class StabNet(nn.Module):
    """A backbone over the stacked frames, followed by global average pooling and an MLP."""

    settings: ModelSettings
    axis: str | None = None  # The device axis that BatchNorm synchronises its statistics over.

    @nn.compact
    def __call__(self, frames: Array) -> Array:
        """Returns float32 offsets (B, 25, 2), from the history and then the shaky frame, (B, 7, H, W, 3) in 0..255."""
        settings = self.settings
        *history, shaky = jnp.unstack(imagenet_normalise(frames), axis=1)
        if settings.differences:
            history = [frame - shaky for frame in history]
        x = jnp.concatenate([*history, shaky], -1).astype(compute_dtype(settings.precision))

        make_backbone = find_backbone("model.name", settings.name).build
        feature_maps = make_backbone(norm=partial(BatchNorm, False, self.axis), name="backbone")(x)
        x = feature_maps[-1].mean((1, 2), jnp.float32)
        for index, width in enumerate(settings.hidden):
            x = leaky_relu(Linear(width, name=f"hidden.{index}")(x), 0.2)

        kernel_init = nn.initializers.zeros if settings.start_neutral else TORCH_DEFAULT
        with exact_products():
            offsets = Linear(2 * GRID_SIDE**2, kernel_init, nn.initializers.zeros, name="offsets")(x)
        return settings.gain * offsets.reshape(len(offsets), -1, 2)


def init_variables(model: ModelSettings, key: Array) -> Variables:
    frames = jnp.zeros((1, len(HISTORY) + 1, 32, 32, 3))
    encoder_variables = {}
    if model.has_encoder:
        encoder_variables["fixed"] = {"encoder": _build_encoder(model).init(key, frames[:, 0])}
    return {**StabNet(model).init(key, frames), **encoder_variables}


def stabnet_variables(variables: Variables) -> Variables:
    """Returns StabNet's own collections, without the frozen encoder and the flow network."""
    return {"params": variables["params"], "batch_stats": variables["batch_stats"]}


def predict_offsets(model: ModelSettings, variables: Variables, frames: Array) -> Array:
    """Runs `StabNet` in evaluation mode, with BatchNorm's running statistics."""
    offsets: Any = StabNet(model).apply(stabnet_variables(variables), frames)
    return offsets


def encode_images(model: ModelSettings, variables: Variables, images: Array) -> Array:
    """Returns the frozen encoder's last feature map, float32 (B, h, w, C), for images (B, H, W, 3) in [0, 1]."""
    x = imagenet_normalise(255 * images).astype(compute_dtype(model.precision))
    feature_maps: Any = _build_encoder(model).apply(variables["fixed"]["encoder"], x)
    return feature_maps[-1].astype(jnp.float32)


def _build_encoder(model: ModelSettings) -> nn.Module:
    return find_backbone("loss.encoder.name", model.encoder_name).build()
