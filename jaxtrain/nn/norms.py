"""Normalisation layers with PyTorch's numerics. Statistics are float32 under any precision."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

EPSILON = 1e-5


def _scale_and_bias(module: nn.Module, channels: int) -> tuple[Array, Array]:
    return (
        module.param("scale", nn.initializers.ones, (channels,)),
        module.param("bias", nn.initializers.zeros, (channels,)),
    )


class LayerNorm(nn.Module):
    """Normalises the last axis of (..., C)."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale, bias = _scale_and_bias(self, x.shape[-1])
        centred = x - x.mean(-1, jnp.float32, keepdims=True)
        return (centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + EPSILON) * scale + bias).astype(x.dtype)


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

        wide = x.astype(jnp.float32)
        centred = wide - group_mean(wide)
        return (centred * (lax.rsqrt(group_mean(centred**2) + EPSILON) * scale) + bias).astype(x.dtype)


class FrozenBatchNorm(nn.Module):
    """BatchNorm over (..., C) whose scale, bias and statistics are all in the `constants` collection."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale, bias, mean, var = (
            self.variable("constants", name, jnp.full, x.shape[-1:], value, jnp.float32).value
            for name, value in (("scale", 1), ("bias", 0), ("mean", 0), ("var", 1))
        )
        gain = scale * lax.rsqrt(var + EPSILON)
        return (x.astype(jnp.float32) * gain + (bias - mean * gain)).astype(x.dtype)
