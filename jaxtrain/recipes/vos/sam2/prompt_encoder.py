"""Turns clicks, boxes and masks into the decoder's tokens and its dense prompt."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.activations import gelu
from jaxtrain.nn.layers import Conv
from jaxtrain.nn.norms import LayerNorm

NO_POINT = -1  # The label that pads an array of points. The others are those of `vos/points.py`.
_EPSILON = 1e-6


def embedding(module: nn.Module, name: str, rows: int, width: int) -> Array:
    return module.param(f"{name}.weight", nn.initializers.normal(1.0), (rows, width))


class _MaskEmbedding(nn.Module):
    width: int

    @nn.compact
    def __call__(self, logits: Array) -> Array:
        x = logits[..., None]
        for number, channels in ((1, 4), (2, 16)):
            x = Conv(channels, 2, stride=2, padding=0, name=f"conv{number}")(x)
            x = gelu(LayerNorm(_EPSILON, name=f"layer_norm{number}")(x))
        return Conv(self.width, name="conv3")(x)


class PromptEncoder(nn.Module):
    width: int

    def setup(self) -> None:
        def random_frequencies() -> Array:
            return jax.random.normal(self.make_rng("params"), (2, self.width // 2))

        self.frequencies = self.variable("constants", "shared_embedding.positional_embedding", random_frequencies).value
        self.of_label = embedding(self, "point_embed", 4, self.width)
        self.not_a_point = embedding(self, "not_a_point_embed", 1, self.width)
        self.no_mask = embedding(self, "no_mask_embed", 1, self.width)
        self.mask_embed = _MaskEmbedding(self.width)

    def _fourier_code(self, positions: Array | np.ndarray) -> Array:
        """Codes positions (..., 2), as x and y from 0 to 1."""
        angles = 2 * np.pi * jnp.matmul(2 * positions - 1, self.frequencies, precision="highest")
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)

    def grid_code(self, side: int) -> Array:
        """Returns (side * side, C)."""
        rows, columns = np.indices((side, side), np.float32).reshape(2, -1)
        return self._fourier_code((np.stack([columns, rows], axis=1) + 0.5) / side)

    def tokens(self, points: Array, image_size: int) -> tuple[Array, Array]:
        """Returns tokens (O, P + 1, C) and which of them count, for points (O, P, 3) with the padding last.

        One `not_a_point` token follows the points. Without any points there are two.
        """
        points = jnp.pad(points, ((0, 0), (0, 1), (0, 0)), constant_values=NO_POINT)
        labels = points[..., 2].astype(jnp.int32)
        is_point = labels != NO_POINT
        coded = self._fourier_code((points[..., :2] + 0.5) / image_size) + self.of_label[labels.clip(0)]
        counts = jnp.arange(labels.shape[1]) <= jnp.maximum(is_point.sum(1, keepdims=True), 1)
        return jnp.where(is_point[..., None], coded, self.not_a_point), counts

    def dense(self, logits: Array | None) -> Array:
        """Embeds earlier logits (O, S / 4, S / 4) as (O, g, g, C), or their absence as (1, C)."""
        return self.no_mask if logits is None else self.mask_embed(logits)
