"""Normalisation layers with PyTorch's numerics. Statistics are float32, also under mixed precision."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

EPSILON = 1e-5
Norm = Callable[..., nn.Module]  # It takes `name` and returns a normalisation layer.
Statistics = Literal["running", "batch"]


def _scale_and_bias(module: nn.Module, channels: int) -> tuple[Array, Array]:
    return (
        module.param("scale", nn.initializers.ones, (channels,)),
        module.param("bias", nn.initializers.zeros, (channels,)),
    )


# With these two functions rematerialised, the backward pass saves only x and the statistics.
@partial(jax.checkpoint, prevent_cse=False)
def _normalise(x: Array, mean: Array, variance: Array, scale: Array, bias: Array, epsilon: float = EPSILON) -> Array:
    return ((x - mean) * (lax.rsqrt(variance + epsilon) * scale) + bias).astype(x.dtype)


@partial(jax.checkpoint, prevent_cse=False)
def _squared_deviation(x: Array, mean: Array) -> Array:
    return (x - mean) ** 2


def instance_norm(x: Array) -> Array:
    """Normalises each channel of each example of (B, H, W, C), without learned parameters."""
    mean = x.mean((1, 2), jnp.float32, keepdims=True)
    variance = _squared_deviation(x, mean).mean((1, 2), keepdims=True)
    return _normalise(x, mean, variance, 1.0, 0.0)


class LayerNorm(nn.Module):
    """Layer normalisation over the last axis of (..., C)."""

    epsilon: float = EPSILON

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale, bias = _scale_and_bias(self, x.shape[-1])
        mean = x.mean(-1, jnp.float32, keepdims=True)
        variance = _squared_deviation(x, mean).mean(-1, keepdims=True)
        return _normalise(x, mean, variance, scale, bias, self.epsilon)


class GroupNorm(nn.Module):
    """Group normalisation of (B, H, W, C), over all positions and each contiguous group of channels."""

    groups: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, _, _, channels = x.shape
        scale, bias = _scale_and_bias(self, channels)

        def group_mean(values: Array) -> Array:
            # The positions are reduced first, because a reduction that keeps the channel axis vectorises.
            means = values.mean((1, 2)).reshape(batch, self.groups, -1).mean(2)
            return jnp.repeat(means, channels // self.groups, axis=1)[:, None, None]

        mean = group_mean(x.astype(jnp.float32))
        variance = group_mean(_squared_deviation(x, mean))
        return _normalise(x, mean, variance, scale, bias)


class BatchNorm(nn.Module):
    """Batch normalisation of (B, H, W, C).

    A frozen layer keeps its scale, bias and statistics in the `constants` collection. Otherwise the layer is in
    training mode wherever the `batch_stats` collection is mutable: it normalises by the batch's statistics and updates
    its running ones.
    """

    frozen: bool = True
    axis: str | None = None  # The device axis over which the batch's statistics are synchronised.
    epsilon: float = EPSILON
    momentum: float = 0.1  # The weight of the new value in the running statistics, as in PyTorch.

    @nn.compact
    def __call__(self, x: Array, statistics: Statistics | None = None, mask: Array | None = None) -> Array:
        """Normalises x.

        `statistics` chooses the statistics whatever the mode, and leaves the running ones unchanged. A `mask`
        (B, H, 1, 1) keeps padding out of the batch's statistics.
        """

        def declare(name: str, initial_value: float) -> nn.Variable:
            collection = "constants" if self.frozen else "batch_stats"
            return self.variable(collection, name, jnp.full, x.shape[-1:], initial_value, jnp.float32)

        x_f32 = x.astype(jnp.float32)
        running_mean = declare("mean", 0)
        running_variance = declare("var", 1)
        mean, variance = running_mean.value, running_variance.value
        if self.frozen:
            scale = declare("scale", 1).value
            bias = declare("bias", 0).value
        else:
            scale, bias = _scale_and_bias(self, x.shape[-1])
            training = statistics is None and self.is_mutable_collection("batch_stats") and not self.is_initializing()
            if training or statistics == "batch":
                mean = self._batch_mean(x_f32, mask)
                variance = self._batch_mean((x_f32 - mean) ** 2, mask)
            if training:
                count = self._values_per_channel(x, mask)
                unbiased_variance = variance * count / jnp.maximum(count - 1, 1)
                running_mean.value += self.momentum * (mean - running_mean.value)
                running_variance.value += self.momentum * (unbiased_variance - running_variance.value)
        gain = scale * lax.rsqrt(variance + self.epsilon)
        return (x_f32 * gain + (bias - mean * gain)).astype(x.dtype)

    def _values_per_channel(self, x: Array, mask: Array | None) -> Any:
        devices = lax.axis_size(self.axis) if self.axis else 1
        count = x.size // x.shape[-1] * devices
        return count if mask is None else count * self._batch_mean(mask.astype(jnp.float32))

    def _batch_mean(self, x: Array, mask: Array | None = None) -> Array:
        if mask is not None:
            return self._batch_mean(x * mask) / jnp.maximum(self._batch_mean(mask.astype(x.dtype)), 1e-12)
        local_mean = x.mean((0, 1, 2))
        return lax.pmean(local_mean, self.axis) if self.axis else local_mean


class RunningNorm(BatchNorm):
    """A BatchNorm that uses its running statistics even in training."""

    def __call__(self, x: Array, *_: Any, **__: Any) -> Array:
        return super().__call__(x, "running")
