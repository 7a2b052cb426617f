"""StabNet's regressor, the frozen encoder of the `cor` term, and where their first weights come from."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import leaky_relu
from jaxtrain.nn.classifier import BACKBONES
from jaxtrain.nn.imagenet import normalised
from jaxtrain.nn.layers import TORCH_DEFAULT, Linear
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.recipes.stabilise.spline import SIDE
from jaxtrain.trees import Tensors, Variables
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch, to_torch

HISTORY = (32, 16, 8, 4, 2, 1)  # How many frames ago the steady frames are that the network sees.
_ENCODER_ADVICE = "Download its model.safetensors yourself and pass --config.loss.encoder.pretrained=FILE."


class StabNet(nn.Module):
    config: ConfigDict
    axis: str | None = None  # The devices that BatchNorm takes its statistics over.

    @nn.compact
    def __call__(self, frames: Array) -> Array:
        """The history and then the shaky frame, (B, 7, H, W, 3) in 0..255 -> float32 offsets (B, 25, 2)."""
        settings = self.config.model
        *history, shaky = jnp.unstack(normalised(frames), axis=1)
        history = [earlier - shaky for earlier in history] if settings.differences else history
        x = jnp.concatenate([*history, shaky], -1).astype(compute_dtype(self.config.precision))
        build = load_function("model.name", settings.name, BACKBONES)
        x = build(norm=partial(BatchNorm, False, self.axis), name="backbone")(x)[-1].mean((1, 2), jnp.float32)
        for index, width in enumerate(settings.hidden):
            x = leaky_relu(Linear(width, name=f"hidden.{index}")(x), 0.2)
        start = nn.initializers.zeros if settings.start_neutral else TORCH_DEFAULT
        return settings.gain * Linear(2 * SIDE**2, start, nn.initializers.zeros, name="offsets")(x).reshape(
            len(x), -1, 2
        )


def offsets_of(config: ConfigDict, variables: Variables, frames: Array) -> Array:
    """With the running statistics."""
    offsets: Any = StabNet(config).apply({name: variables[name] for name in ("params", "batch_stats")}, frames)
    return offsets


def _encoder(config: ConfigDict) -> nn.Module:
    return load_function("loss.encoder.name", config.loss.encoder.name, BACKBONES)()


def encoded(config: ConfigDict, variables: Variables, images: Array) -> Array:
    """(B, H, W, 3) in [0, 1] -> the frozen encoder's last map, in float32."""
    x = normalised(255 * images).astype(compute_dtype(config.precision))
    maps: Any = _encoder(config).apply(variables["fixed"]["encoder"], x)
    return maps[-1].astype(jnp.float32)


def random_variables(config: ConfigDict, key: Array) -> Variables:
    frames = jnp.zeros((1, len(HISTORY) + 1, 32, 32, 3))
    fixed = {"fixed": {"encoder": _encoder(config).init(key, frames[:, 0])}} if config.loss.weights.cor else {}
    return {**StabNet(config).init(key, frames), **fixed}


def pretrained_variables(config: ConfigDict, shapes: Variables) -> Variables:
    given = {"fixed": {"encoder": _pretrained_encoder(config, shapes["fixed"]["encoder"])}} if "fixed" in shapes else {}
    if source := config.model.pretrained:
        wanted = {name: dict(shapes[name]["backbone"]) for name in ("params", "batch_stats")}
        del wanted["params"]["conv1"]  # It has seven frames to read.
        loaded = from_torch(wanted, read_pretrained(source), f"model.pretrained={source}")
        given |= {name: {"backbone": x} for name, x in loaded.items()}
    return given


def _pretrained_encoder(config: ConfigDict, shapes: Variables) -> Variables:
    key = "loss.encoder.pretrained"
    return from_torch(shapes, read_pretrained(config[key], key, _ENCODER_ADVICE), f"{key}={config[key]}")


def adapt_tensors(config: ConfigDict, tensors: Tensors) -> Tensors:
    """A stage can follow one that had other frozen networks, or none."""
    unused = ("encoder.",) * (not config.loss.weights.cor) + ("flow.",) * (not config.flow.weights)
    tensors = {name: x for name, x in tensors.items() if not name.startswith(unused)}
    if not config.loss.weights.cor or any(name.startswith("encoder.") for name in tensors):
        return tensors
    shapes = jax.eval_shape(partial(random_variables, config), jax.random.key(0))["fixed"]["encoder"]
    return tensors | to_torch({"fixed": {"encoder": _pretrained_encoder(config, shapes)}})
