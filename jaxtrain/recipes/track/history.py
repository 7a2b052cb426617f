"""Attention from the objects of earlier frames to the places of this one."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.layers import TORCH_DEFAULT, Conv, Linear
from jaxtrain.recipes.track.heads import gathered


def features_at(features: Array, centres: Array) -> Array:
    """(B, H, W, C) at the cells nearest to centres (B, K, 2) as x, y: (B, K, C)."""
    _, height, width, _ = features.shape
    cells = jnp.round(centres).astype(jnp.int32).clip(0, jnp.array([width - 1, height - 1]))
    return gathered(features, cells[..., 1] * width + cells[..., 0])


def _unit(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-16)


class HistoryAttention(nn.Module):
    @nn.compact
    def __call__(self, features: Array, objects: Array, real: Array) -> Array:
        """The part of the features (B, H, W, C) that the objects (B, N, C) attend to. `real` (B, N) marks those."""
        width = features.shape[-1]
        queries = _unit(Linear(width, TORCH_DEFAULT, name="fc_pr")(objects))
        keys = _unit(Conv(width, kernel_init=TORCH_DEFAULT, name="cnn_ft")(features))
        shares = nn.softmax(jnp.einsum("bnc,bhwc->bnhw", queries, keys), axis=(2, 3))
        return features * jnp.einsum("bnhw,bn->bhw", shares, real.astype(jnp.float32))[..., None].astype(features.dtype)
