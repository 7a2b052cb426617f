"""The networks that restore images (B, H, W, C) in [0, 1], and the critics that tell their outputs from targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.errors import UsageError
from jaxtrain.nn import activations, layers
from jaxtrain.nn.layers import Dropout, Expand
from jaxtrain.nn.norms import BatchNorm, instance_norm
from jaxtrain.nn.resize import max_pool_2x2
from jaxtrain.trees import Variables

Conv = partial(layers.Conv, kernel_init=layers.TORCH_DEFAULT)
Linear = partial(layers.Linear, kernel_init=layers.TORCH_DEFAULT)
MODELS = ("unet", "agunet", "mlp", "identity")
CRITICS = ("none", "dcgan", "dense")
NORMS = ("instance", "batch", "none")
# jaxtrain's own ReLU compiles differently under a gradient, so both losses could not share one forward pass.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "leaky_relu": nn.leaky_relu,
    "relu": nn.relu,
    "elu": nn.elu,
    "gelu": activations.gelu,
    "tanh": nn.tanh,
    "sigmoid": nn.sigmoid,
}
_MLP_LAYERS = ((512, 0.5), (256, 0.25), (512, 0.25))  # Each layer's width and dropout rate.
_RESIDUAL_MARGIN = 0.01  # Inputs are clipped this far from black and white, whose logits are infinite.


@dataclass(frozen=True)
class CriticSettings:
    """The keys of the config's `critic` section that the network and the losses read."""

    name: str
    weight: float
    width: int
    blocks: int
    dropout: float
    label_smoothing: bool

    @property
    def enabled(self) -> bool:
        return self.name != "none"


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` and `critic` sections, with the patches' shape and the precision."""

    name: str
    width: int
    levels: int
    norm: str
    activation: str
    dropout: float
    residual: bool
    critic: CriticSettings
    patch_shape: tuple[int, ...]  # (H, W, C)
    precision: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.model,
            critic=settings_from(CriticSettings, config.critic),
            patch_shape=(*config.data.size, config.data.channels),
            precision=config.precision,
        )


class ModelOutput(NamedTuple):
    """The restored images. A user's `loss.name` function receives this, so the field names are public."""

    images: Array  # Float32 (B, H, W, C), in [0, 1].
    logits: Array  # The images before the sigmoid.


class BlockStyle(NamedTuple):
    """What all blocks of a U-Net have in common."""

    norm: str
    activation: str
    dropout: float
    axis: str | None = None  # The devices that BatchNorm is synchronised over.


class _UNetBlock(nn.Module):
    """Two 3x3 convolutions. With a skip connection, the input is first upsampled and concatenated with it."""

    features: int
    style: BlockStyle
    gated: bool = False  # Whether the skip connection passes through an attention gate.

    @nn.compact
    def __call__(self, x: Array, keys: Array | None, skip: Array | None = None) -> Array:
        if skip is not None:
            x = Expand(self.features, 2, name="upconv")(x)
            # Pooling an odd side drops a row or a column, which padding brings back.
            x = jnp.pad(x, [(0, skip_side - side) for skip_side, side in zip(skip.shape, x.shape, strict=True)])
            if self.gated:
                skip = skip * self._attention_gate(skip, x)
            x = jnp.concatenate([x, skip], axis=-1)
        for name in ("conv1", "conv2"):
            x = ACTIVATIONS[self.style.activation](self._conv_norm(name, x, self.features, size=3))
            x = Dropout(self.style.dropout, (1, 2), name=f"{name}_dropout")(x, keys)
        return x

    def _attention_gate(self, skip: Array, upsampled: Array) -> Array:
        """Returns the skip connection's weights (B, H, W, 1)."""
        hidden = self._conv_norm("gate_skip", skip, self.features)
        hidden += self._conv_norm("gate_up", upsampled, self.features)
        return nn.sigmoid(self._conv_norm("gate_out", nn.relu(hidden), 1))

    def _conv_norm(self, name: str, x: Array, features: int, size: int = 1) -> Array:
        x = Conv(features, size, use_bias=size == 1, name=name)(x)
        if self.style.norm == "batch":
            return BatchNorm(False, self.style.axis, name=f"{name}_bn")(x)
        if self.style.norm == "instance":
            return instance_norm(x)
        return x


class UNet(nn.Module):
    """A U-Net from images (B, H, W, C) to logits of the same shape. With `gated`, it is an attention U-Net."""

    width: int
    most_levels: int  # Small images get fewer levels, so that the deepest map is at least 2x2.
    style: BlockStyle
    gated: bool

    @nn.compact
    def __call__(self, images: Array, keys: Array | None) -> Array:
        log2_short_side = min(images.shape[1:3]).bit_length() - 1
        levels = min(self.most_levels, log2_short_side)
        x = _UNetBlock(self.width, self.style, name="stem")(images, keys)
        skips = []
        for level in range(levels - 1):
            skips.append(x)
            x = _UNetBlock(2 * x.shape[-1], self.style, name=f"down{level}")(max_pool_2x2(x), keys)
        for level, skip in enumerate(reversed(skips)):
            x = _UNetBlock(skip.shape[-1], self.style, self.gated, name=f"up{level}")(x, keys, skip)
        return Conv(images.shape[-1], name="head")(x)


class Mlp(nn.Module):
    """A multilayer perceptron from flattened images (B, H, W, C) to logits of the same shape."""

    activation: str

    @nn.compact
    def __call__(self, images: Array, keys: Array | None) -> Array:
        x = images.reshape(len(images), -1)
        for index, (features, dropout_rate) in enumerate(_MLP_LAYERS):
            x = ACTIVATIONS[self.activation](Linear(features, name=f"dense{index}")(x))
            x = Dropout(dropout_rate)(x, keys)
        return Linear(images[0].size, name="head")(x).reshape(images.shape)


class Critic(nn.Module):
    """A discriminator whose logit (B,) is high for targets: convolutions as in DCGAN, then one dense layer."""

    width: int  # With 0, there is only the dense layer.
    blocks: int
    dropout: float

    @nn.compact
    def __call__(self, images: Array, keys: Array | None) -> Array:
        x = self._convolve(images, keys) if self.width else images
        return Linear(1, name="dense")(x.reshape(len(x), -1))[:, 0]

    def _convolve(self, x: Array, keys: Array | None) -> Array:
        for block in range(self.blocks + 1):
            if block > 0 and min(x.shape[1:3]) <= 3:
                break
            x = nn.leaky_relu(Conv(self.width * 2**block, 3, 2, use_bias=False, name=f"conv{block}")(x))
            x = Dropout(self.dropout, (1, 2))(x, keys)
        if min(x.shape[1:3]) < 3:
            raise UsageError(f"critic.blocks={self.blocks} leaves under 3x3 of a patch. Use fewer, or larger patches.")
        return nn.leaky_relu(Conv(1, 3, use_bias=False, padding=0, name="out")(x))


class Networks(nn.Module):
    """The model and its critic under one set of variables. Passing `keys` (B,) to a method turns dropout on."""

    model: UNet | Mlp | None  # None is the identity.
    critic: Critic | None
    residual: bool
    dtype: DTypeLike

    def restore(self, images: Array, keys: Array | None = None) -> ModelOutput:
        if self.model is None:
            return ModelOutput(images, _clipped_logit(images, 1e-6))
        logits = self.model(images.astype(self.dtype), keys).astype(jnp.float32)
        if self.residual:
            logits += _clipped_logit(images, _RESIDUAL_MARGIN)
        return ModelOutput(nn.sigmoid(logits), logits)

    def discriminate(self, images: Array, keys: Array | None = None) -> Array:
        """Returns the critic's float32 logits (B,)."""
        assert self.critic
        return self.critic(images.astype(self.dtype), keys).astype(jnp.float32)

    def __call__(self, images: Array) -> Array:
        """Runs both networks, so that `init` creates every parameter."""
        restored = self.restore(images).images
        return self.discriminate(restored) if self.critic else restored


def _clipped_logit(images: Array, margin: float) -> Array:
    return jax.scipy.special.logit(jnp.clip(images, margin, 1 - margin))


def make_networks(settings: ModelSettings, axis: str | None = None) -> Networks:
    """Builds the model and its critic. BatchNorm is synchronised over the devices of `axis`."""
    model = _make_model(settings, axis)
    return Networks(model, _make_critic(settings), settings.residual, compute_dtype(settings.precision))


def _make_model(settings: ModelSettings, axis: str | None) -> UNet | Mlp | None:
    if settings.name == "identity":
        return None
    if settings.name == "mlp":
        return Mlp(settings.activation)
    style = BlockStyle(settings.norm, settings.activation, settings.dropout, axis)
    return UNet(settings.width, settings.levels, style, gated=settings.name == "agunet")


def _make_critic(settings: ModelSettings) -> Critic | None:
    critic = settings.critic
    if not critic.enabled:
        return None
    if critic.name == "dense":
        return Critic(0, critic.blocks, critic.dropout)
    return Critic(critic.width or settings.width, critic.blocks, critic.dropout)


def random_variables(settings: ModelSettings, key: Array) -> Variables:
    variables = make_networks(settings).init(key, jnp.zeros((1, *settings.patch_shape)))
    return {"params": {}, **variables}  # The identity has no parameters, and the engine expects the collection.
