"""The networks that restore images (B, H, W, C) in [0, 1], and the critics that judge them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.errors import UsageError
from jaxtrain.nn import activations, layers
from jaxtrain.nn.layers import Dropout, Expand
from jaxtrain.nn.norms import BatchNorm, instance_norm
from jaxtrain.nn.resize import max_halved
from jaxtrain.trees import Variables

Conv = partial(layers.Conv, kernel_init=layers.TORCH_DEFAULT)
Linear = partial(layers.Linear, kernel_init=layers.TORCH_DEFAULT)
MODELS, CRITICS, NORMS = (
    ("unet", "agunet", "mlp", "identity"),
    ("none", "dcgan", "dense"),
    ("instance", "batch", "none"),
)
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "leaky_relu": nn.leaky_relu,
    "relu": activations.relu,
    "elu": nn.elu,
    "gelu": activations.gelu,
    "tanh": nn.tanh,
    "sigmoid": nn.sigmoid,
}
_MLP = ((512, 0.5), (256, 0.25), (512, 0.25))  # Width and dropout.
_RESIDUAL_MARGIN = 0.01  # From black and white, whose logits are infinite.


class Restored(NamedTuple):
    images: Array  # Float32, in [0, 1].
    logits: Array


class Style(NamedTuple):
    norm: str
    activation: str
    dropout: float
    axis: str | None = None  # The devices that BatchNorm takes its statistics over.


class _Stage(nn.Module):
    """Two convolutions, after the deeper map has been enlarged and joined with the skip, if there is one."""

    features: int
    style: Style
    gated: bool = False

    @nn.compact
    def __call__(self, x: Array, keys: Array | None, skip: Array | None = None) -> Array:
        if skip is not None:
            x = Expand(self.features, 2, name="upconv")(x)
            x = jnp.pad(x, [(0, wanted - has) for wanted, has in zip(skip.shape, x.shape, strict=True)])
            x = jnp.concatenate([x, skip * self._gate(skip, x) if self.gated else skip], axis=-1)
        for name in ("conv1", "conv2"):
            x = ACTIVATIONS[self.style.activation](self._normed(name, x, self.features, size=3))
            x = Dropout(self.style.dropout, (1, 2), name=f"{name}_dropout")(x, keys)
        return x

    def _gate(self, skip: Array, enlarged: Array) -> Array:
        both = self._normed("gate_skip", skip, self.features) + self._normed("gate_up", enlarged, self.features)
        return nn.sigmoid(self._normed("gate_out", activations.relu(both), 1))

    def _normed(self, name: str, x: Array, features: int, size: int = 1) -> Array:
        x = Conv(features, size, use_bias=size == 1, name=name)(x)
        if self.style.norm == "batch":
            return BatchNorm(False, self.style.axis, name=f"{name}_bn")(x)
        return instance_norm(x) if self.style.norm == "instance" else x


class UNet(nn.Module):
    width: int
    most_levels: int
    style: Style
    gated: bool

    @nn.compact
    def __call__(self, images: Array, keys: Array | None) -> Array:
        maps = [_Stage(self.width, self.style, name="stem")(images, keys)]
        for level in range(min(self.most_levels, min(images.shape[1:3]).bit_length() - 1) - 1):
            maps.append(_Stage(2 * maps[-1].shape[-1], self.style, name=f"down{level}")(max_halved(maps[-1]), keys))
        x = maps.pop()
        for level, skip in enumerate(reversed(maps)):
            x = _Stage(skip.shape[-1], self.style, self.gated, name=f"up{level}")(x, keys, skip)
        return Conv(images.shape[-1], name="head")(x)


class Mlp(nn.Module):
    activation: str

    @nn.compact
    def __call__(self, images: Array, keys: Array | None) -> Array:
        x = images.reshape(len(images), -1)
        for number, (features, rate) in enumerate(_MLP):
            x = Dropout(rate)(ACTIVATIONS[self.activation](Linear(features, name=f"dense{number}")(x)), keys)
        return Linear(images[0].size, name="head")(x).reshape(images.shape)


class Critic(nn.Module):
    """Convolutions as in DCGAN, unless `width` is 0, and one dense layer to a logit (B,) that is high for targets."""

    width: int
    blocks: int
    dropout: float

    @nn.compact
    def __call__(self, x: Array, keys: Array | None) -> Array:
        if self.width:
            for block in range(self.blocks + 1):
                if block and min(x.shape[1:3]) <= 3:
                    break
                x = nn.leaky_relu(Conv(self.width * 2**block, 3, 2, use_bias=False, name=f"conv{block}")(x))
                x = Dropout(self.dropout, (1, 2))(x, keys)
            if min(x.shape[1:3]) < 3:
                raise UsageError(
                    f"critic.blocks={self.blocks} leaves under 3x3 of a patch. Use fewer, or larger patches."
                )
            x = nn.leaky_relu(Conv(1, 3, use_bias=False, padding=0, name="out")(x))
        return Linear(1, name="dense")(x.reshape(len(x), -1))[:, 0]


class Networks(nn.Module):
    """`keys` (B,) switch dropout on."""

    model: UNet | Mlp | None  # None is the identity.
    critic: Critic | None
    residual: bool
    dtype: DTypeLike

    def restore(self, images: Array, keys: Array | None = None) -> Restored:
        if self.model is None:
            return Restored(images, _logit(images, 1e-6))
        logits = self.model(images.astype(self.dtype), keys).astype(jnp.float32)
        logits += _logit(images, _RESIDUAL_MARGIN) if self.residual else 0
        return Restored(nn.sigmoid(logits), logits)

    def judge(self, images: Array, keys: Array | None = None) -> Array:
        assert self.critic
        return self.critic(images.astype(self.dtype), keys).astype(jnp.float32)

    def __call__(self, images: Array) -> Array:
        """Uses every parameter."""
        restored = self.restore(images).images
        return self.judge(restored) if self.critic else restored


def _logit(images: Array, margin: float) -> Array:
    return jax.scipy.special.logit(jnp.clip(images, margin, 1 - margin))


def make_networks(config: ConfigDict, axis: str | None = None) -> Networks:
    model, critic = config.model, config.critic
    style = Style(model.norm, model.activation, model.dropout, axis)
    unet = UNet(model.width, model.levels, style, gated=model.name == "agunet")
    critic_width = (critic.width or model.width) if critic.name == "dcgan" else 0
    return Networks(
        {"mlp": Mlp(model.activation), "identity": None}.get(model.name, unet),
        None if critic.name == "none" else Critic(critic_width, critic.blocks, critic.dropout),
        model.residual,
        compute_dtype(config.precision),
    )


def random_variables(config: ConfigDict, key: Array) -> Variables:
    images = jnp.zeros((1, *config.data.size, config.data.channels))
    return {"params": {}} | dict(make_networks(config).init(key, images))
