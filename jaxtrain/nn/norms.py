"""Normalisation layers with PyTorch's numerics. Statistics are float32 under any precision."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

EPSILON = 1e-5
Norm = Callable[..., nn.Module]  # Makes a norm layer from its name.
Statistics = Literal["running", "batch"]


def _scale_and_bias(module: nn.Module, channels: int) -> tuple[Array, Array]:
    return (
        module.param("scale", nn.initializers.ones, (channels,)),
        module.param("bias", nn.initializers.zeros, (channels,)),
    )


@partial(jax.checkpoint, prevent_cse=False)  # Keeps only x and the statistics for the backward pass.
def _normalised(x: Array, mean: Array, variance: Array, scale: Array, bias: Array, epsilon: float = EPSILON) -> Array:
    return ((x - mean) * (lax.rsqrt(variance + epsilon) * scale) + bias).astype(x.dtype)


@partial(jax.checkpoint, prevent_cse=False)
def _squared_deviation(x: Array, mean: Array) -> Array:
    return (x - mean) ** 2


def instance_norm(x: Array) -> Array:
    """Normalises each channel of each example of (B, H, W, C), with no parameters."""
    mean = x.mean((1, 2), jnp.float32, keepdims=True)
    return _normalised(x, mean, _squared_deviation(x, mean).mean((1, 2), keepdims=True), 1.0, 0.0)


class LayerNorm(nn.Module):
    """Normalises the last axis of (..., C)."""

    epsilon: float = EPSILON

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale, bias = _scale_and_bias(self, x.shape[-1])
        mean = x.mean(-1, jnp.float32, keepdims=True)
        return _normalised(x, mean, _squared_deviation(x, mean).mean(-1, keepdims=True), scale, bias, self.epsilon)


class GroupNorm(nn.Module):
    """Normalises each example of (B, H, W, C) over all positions and a contiguous group of channels."""

    groups: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, _, _, channels = x.shape
        scale, bias = _scale_and_bias(self, channels)

        def group_mean(values: Array) -> Array:
            # Positions first: a reduction that keeps the channel axis vectorises.
            means = values.mean((1, 2)).reshape(batch, self.groups, -1).mean(2)
            return jnp.repeat(means, channels // self.groups, axis=1)[:, None, None]

        mean = group_mean(x.astype(jnp.float32))
        return _normalised(x, mean, group_mean(_squared_deviation(x, mean)), scale, bias)


class BatchNorm(nn.Module):
    """Normalises each channel of (B, H, W, C).

    Frozen, its scale, bias and statistics are all in the `constants` collection. Otherwise it uses the batch's
    statistics, over all devices of `axis`, wherever the `batch_stats` collection is mutable, unless it is told
    which `statistics` to use. A `mask` (B, H, 1, 1) keeps padding out of the batch's.
    """

    frozen: bool = True
    axis: str | None = None
    epsilon: float = EPSILON
    momentum: float = 0.1  # PyTorch's: the share of the new value.

    @nn.compact
    def __call__(self, x: Array, statistics: Statistics | None = None, mask: Array | None = None) -> Array:
        def stored(name: str, value: float) -> nn.Variable:
            collection = "constants" if self.frozen else "batch_stats"
            return self.variable(collection, name, jnp.full, x.shape[-1:], value, jnp.float32)

        wide, kept = x.astype(jnp.float32), (stored("mean", 0), stored("var", 1))
        mean, var = (variable.value for variable in kept)
        if self.frozen:
            scale, bias = stored("scale", 1).value, stored("bias", 0).value
        else:
            scale, bias = _scale_and_bias(self, x.shape[-1])
            learning = self.is_mutable_collection("batch_stats") and not (statistics or self.is_initializing())
            if learning or statistics == "batch":
                mean = self._batch_mean(wide, mask)
                var = self._batch_mean((wide - mean) ** 2, mask)
            if learning:
                count: Any = x.size // x.shape[-1] * (lax.axis_size(self.axis) if self.axis else 1)
                count = count if mask is None else count * self._batch_mean(mask.astype(jnp.float32))
                for variable, value in zip(kept, (mean, var * count / jnp.maximum(count - 1, 1)), strict=True):
                    variable.value += self.momentum * (value - variable.value)
        gain = scale * lax.rsqrt(var + self.epsilon)
        return (wide * gain + (bias - mean * gain)).astype(x.dtype)

    def _batch_mean(self, x: Array, mask: Array | None = None) -> Array:
        if mask is not None:
            return self._batch_mean(x * mask) / jnp.maximum(self._batch_mean(mask.astype(x.dtype)), 1e-12)
        return lax.pmean(x.mean((0, 1, 2)), self.axis) if self.axis else x.mean((0, 1, 2))
