"""The acoustic model: convolutions over time and frequency, recurrent layers, and logits for each frame."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.ragged import pad_batch
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Dropout, Linear
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.nn.recurrent import Recurrent
from jaxtrain.nn.wide_conv import wide_conv
from jaxtrain.recipes.speech.features import FeatureSettings
from jaxtrain.recipes.speech.vocabulary import Vocabulary
from jaxtrain.trees import Variables

_Conv = partial(nn.Conv, kernel_init=TORCH_DEFAULT, conv_general_dilated=wide_conv)


@dataclass(frozen=True)
class ConvSettings:
    """The config's `model.conv` section. Each tuple has one value for each layer."""

    channels: tuple[int, ...]
    frames: tuple[int, ...]
    bins: tuple[int, ...]
    frame_strides: tuple[int, ...]
    bin_strides: tuple[int, ...]
    bin_padding: tuple[int, ...]
    pad_time: bool
    batch_norm: bool

    @property
    def receptive_field(self) -> int:
        """The number of input frames that one output of the whole stack depends on."""
        return 1 + sum((size - 1) * math.prod(self.frame_strides[:layer]) for layer, size in enumerate(self.frames))

    @property
    def total_stride(self) -> int:
        """The number of input frames between two outputs of the whole stack."""
        return math.prod(self.frame_strides)

    @property
    def time_padding(self) -> int:
        """The number of frames that `network_inputs` adds at either end of an utterance."""
        return self.receptive_field // 2 if self.pad_time else 0

    def output_length(self, padded_length: Any) -> Any:
        return np.maximum((padded_length - self.receptive_field) // self.total_stride + 1, 0)


@dataclass(frozen=True)
class RnnSettings:
    """The config's `model.rnn` section."""

    kind: str
    width: int
    layers: int
    bidirectional: bool


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` and `features` sections, with the number of classes and the precision."""

    conv: ConvSettings
    rnn: RnnSettings
    dropout: float
    shared_bn: bool
    features: FeatureSettings
    class_count: int
    precision: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.model,
            features=settings_from(FeatureSettings, config.features),
            class_count=len(Vocabulary(config).labels),
            precision=config.precision,
        )


class RecogniserOutput(NamedTuple):
    logits: Array  # Float32 (B, T, classes).
    lengths: Array  # (B,): how many of the T frames are not padding.
    state: Array  # The recurrent state after the last frame, from which a stream continues.


def make_rnn(settings: ModelSettings, name: str | None = None) -> Recurrent:
    rnn = settings.rnn
    return Recurrent(rnn.kind, rnn.width, rnn.layers, rnn.bidirectional, settings.dropout, name=name)


class Recogniser(nn.Module):
    """A network in the style of Deep Speech 2, under the tensor names of speech-lite."""

    settings: ModelSettings
    axis: str | None = None  # The devices that BatchNorm is synchronised over.

    @nn.compact
    def __call__(
        self, inputs: Mapping[str, Array], state: Array | None = None, keys: Array | None = None
    ) -> RecogniserOutput:
        """Runs on a batch of `network_inputs`, from `state` or else from zeros. `keys` (B,) turn dropout on."""
        x = self._normalise(inputs["features"], inputs["kept"])
        x = x[..., None].astype(compute_dtype(self.settings.precision))
        lengths = inputs["length"]
        for layer in range(len(self.settings.conv.channels)):
            x, lengths = self._conv_layer(layer, x, lengths, keys)
        x = x.swapaxes(2, 3).reshape(*x.shape[:2], -1)  # PyTorch flattens with the channels before the bins.
        rnn = make_rnn(self.settings, name="rnn")
        if state is None:
            state = rnn.fresh_state(len(x))
        x, state = rnn(x, lengths, state, keys)
        logits = Linear(self.settings.class_count, TORCH_DEFAULT, name="fc.fc")(x)
        return RecogniserOutput(logits.astype(jnp.float32), lengths, state)

    def _normalise(self, features: Array, kept: Array) -> Array:
        """Standardises each bin of features (B, T, F) by the training data's statistics, and zeroes masked cells."""
        shape = features.shape[-1:]
        mean = self.variable("constants", "features.average", jnp.zeros, shape, jnp.float32).value
        deviation = self.variable("constants", "features.deviation", jnp.ones, shape, jnp.float32).value
        return jnp.where(kept, (features - mean) / deviation, 0)

    def _conv_layer(self, layer: int, x: Array, lengths: Array, keys: Array | None) -> tuple[Array, Array]:
        """Applies one convolution with its BatchNorm, ReLU and dropout to (B, T, F, C), and updates the lengths."""
        conv = self.settings.conv
        # The original names its modules by their position in one list, where ReLU and dropout take positions too.
        modules_per_layer = 2 + int(conv.batch_norm) + int(self.settings.dropout > 0)
        position = modules_per_layer * layer
        x = _Conv(
            features=conv.channels[layer],
            kernel_size=(conv.frames[layer], conv.bins[layer]),
            strides=(conv.frame_strides[layer], conv.bin_strides[layer]),
            padding=(0, conv.bin_padding[layer]),
            dtype=x.dtype,
            name=f"conv.{position}",
        )(x)
        lengths = jnp.maximum((lengths - conv.frames[layer]) // conv.frame_strides[layer] + 1, 0)
        if conv.batch_norm:
            in_utterance = (jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None]
            x = BatchNorm(False, self.axis, name=f"conv.{position + 1}")(x, mask=in_utterance)
        return Dropout(self.settings.dropout, name=f"dropout{layer}")(relu(x), keys), lengths


def network_inputs(
    conv: ConvSettings, frames: np.ndarray, max_frames: int, kept: np.ndarray | None = None
) -> dict[str, Any]:
    """Returns one utterance's `features`, their mask `kept` and their `length`, padded to hold `max_frames` frames.

    The frames and the mask are (T, F). The network treats cells that are not kept, such as the padding, as the mean.
    """
    if kept is None:
        kept = np.ones(frames.shape, bool)
    padding = conv.time_padding
    padded_size = max(max_frames + 2 * padding, conv.receptive_field)

    def pad_time(cells: np.ndarray) -> np.ndarray:
        return pad_batch(np.pad(cells, ((padding, 0), (0, 0))), padded_size)

    length = len(frames) + 2 * padding if len(frames) else 0
    return {"features": pad_time(frames), "kept": pad_time(kept), "length": np.int32(length)}


def random_variables(settings: ModelSettings, key: Array) -> Variables:
    inputs = network_inputs(settings.conv, np.zeros((1, settings.features.bin_count), np.float32), max_frames=1)
    return dict(Recogniser(settings).init(key, {name: array[None] for name, array in inputs.items()}))
