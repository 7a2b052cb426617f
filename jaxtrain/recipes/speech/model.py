"""Convolutions over time and frequency, recurrent layers, and logits for each frame."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.ragged import filled
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Dropout, Linear
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.nn.recurrent import Recurrent
from jaxtrain.nn.wide_conv import wide_conv
from jaxtrain.recipes.speech.features import bins
from jaxtrain.recipes.speech.vocabulary import Vocabulary
from jaxtrain.trees import Variables

CONV_KEYS = ("channels", "frames", "bins", "frame_strides", "bin_strides", "bin_padding")
_Conv = partial(nn.Conv, kernel_init=TORCH_DEFAULT, conv_general_dilated=wide_conv)


class Timing(NamedTuple):
    """Of all the convolutions together, in frames of features."""

    span: int
    stride: int
    padding: int  # At either end.

    def outputs(self, padded_frames: Any) -> Any:
        return np.maximum((padded_frames - self.span) // self.stride + 1, 0)


def timing(conv: ConfigDict) -> Timing:
    span = 1 + sum((size - 1) * math.prod(conv.frame_strides[:layer]) for layer, size in enumerate(conv.frames))
    return Timing(span, math.prod(conv.frame_strides), span // 2 if conv.pad_time else 0)


def recurrent_layers(model: ConfigDict, **options: Any) -> Recurrent:
    return Recurrent(**model.rnn, dropout=model.dropout, **options)


class Recogniser(nn.Module):
    config: Any
    axis: str | None = None  # The devices that BatchNorm takes its statistics over.

    @nn.compact
    def __call__(
        self, inputs: Mapping[str, Array], state: Array | None = None, keys: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """From batches of `network_inputs`: float32 logits (B, T, classes), their lengths, and the recurrent state."""
        model, x, lengths = self.config.model, inputs["features"], inputs["length"]
        mean, deviation = (
            self.variable("constants", f"features.{name}", jnp.full, x.shape[-1:], value, jnp.float32).value
            for name, value in (("average", 0), ("deviation", 1))
        )
        x = jnp.where(inputs["kept"], (x - mean) / deviation, 0)[..., None].astype(compute_dtype(self.config.precision))
        spacing = (
            2 + model.conv.batch_norm + bool(model.dropout)
        )  # Of the convolutions, in the original's list of layers.
        layers = zip(*(model.conv[key] for key in CONV_KEYS), strict=True)
        for layer, (channels, frames, size, stride, bin_stride, padding) in enumerate(layers):
            shape = channels, (frames, size), (stride, bin_stride), (0, padding)
            x = _Conv(*shape, dtype=x.dtype, name=f"conv.{spacing * layer}")(x)
            lengths = jnp.maximum((lengths - frames) // stride + 1, 0)
            if model.conv.batch_norm:
                inside = (jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None]
                x = BatchNorm(False, self.axis, name=f"conv.{spacing * layer + 1}")(x, mask=inside)
            x = Dropout(model.dropout, name=f"dropout{layer}")(relu(x), keys)
        rnn, x = recurrent_layers(model, name="rnn"), x.swapaxes(2, 3).reshape(*x.shape[:2], -1)
        x, state = rnn(x, lengths, rnn.fresh_state(len(x)) if state is None else state, keys)
        logits = Linear(len(Vocabulary(self.config).labels), TORCH_DEFAULT, name="fc.fc")(x)
        return logits.astype(jnp.float32), lengths, state


def network_inputs(config: ConfigDict, frames: np.ndarray, size: int, kept: np.ndarray | None = None) -> dict[str, Any]:
    """One utterance's features (T, F), with room for `size` frames. Cells that are not `kept` count as the mean."""
    span, _, padding = timing(config.model.conv)
    arrays = {"features": frames, "kept": np.ones(frames.shape, bool) if kept is None else kept}
    arrays = {
        name: filled(np.pad(x, ((padding, 0), (0, 0))), max(size + 2 * padding, span)) for name, x in arrays.items()
    }
    return arrays | {"length": np.int32(len(frames) + 2 * padding if len(frames) else 0)}


def random_variables(config: ConfigDict, key: Array) -> Variables:
    inputs = network_inputs(config, np.zeros((1, bins(config.features)), np.float32), 1)
    return dict(Recogniser(config).init(key, {name: x[None] for name, x in inputs.items()}))
