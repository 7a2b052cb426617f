"""History attention: the objects of earlier frames attend to the positions of the current one."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.layers import TORCH_DEFAULT, Conv, Linear
from jaxtrain.recipes.track.heads import gather_cells


@dataclass(frozen=True)
class HistorySettings:
    """The config's `model.history` section."""

    frames: int
    slots: int
    frozen: bool
    forget: float
    sharpness: float


def features_at(features: Array, centres: Array) -> Array:
    """Returns the values (B, K, C) of features (B, H, W, C) at the cells nearest to centres (B, K, 2) as x, y."""
    _, height, width, _ = features.shape
    nearest = jnp.round(centres).astype(jnp.int32).clip(0, jnp.array([width - 1, height - 1]))
    return gather_cells(features, nearest[..., 1] * width + nearest[..., 0])


def _l2_normalise(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-16)


class HistoryAttention(nn.Module):
    """Cosine-similarity attention, with a softmax over the positions for each object.

    Cosines lie within 1 of zero, so the original's softmax is almost flat, and says nothing about where an object is.
    A `sharpness` multiplies them, and the total attention is then capped at 1.
    """

    sharpness: float = 0.0

    @nn.compact
    def __call__(self, features: Array, object_features: Array, mask: Array) -> Array:
        """Returns the features (B, H, W, C), each position weighted by the total attention that it receives.

        Args:
          features: (B, H, W, C), from the current frame.
          object_features: (B, N, C), from the objects of earlier frames.
          mask: (B, N), true for objects and false for padding.
        """
        channels = features.shape[-1]
        queries = _l2_normalise(Linear(channels, TORCH_DEFAULT, name="fc_pr")(object_features))
        keys = _l2_normalise(Conv(channels, kernel_init=TORCH_DEFAULT, name="cnn_ft")(features))
        attention = nn.softmax((self.sharpness or 1) * jnp.einsum("bnc,bhwc->bnhw", queries, keys), axis=(2, 3))
        total_attention = jnp.einsum("bnhw,bn->bhw", attention, mask.astype(jnp.float32))
        if self.sharpness:
            total_attention = jnp.minimum(total_attention, 1)
        return features * total_attention[..., None].astype(features.dtype)
