"""Brings the previous frame and the prior heatmap into the maps of a backbone that takes a single image.

CenterTrack adds them to DLA's first layer. In a pretrained backbone that would disturb every later one, so here both
frames pass through the backbone as they are, and meet behind it.
"""

from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import Norm
from jaxtrain.nn.resize import max_pool_2x2


class FramePair(nn.Module):
    widths: Sequence[int]  # The channels of the result at each stride.
    norm: Norm

    @nn.compact
    def __call__(self, maps: list[Array], previous_maps: list[Array] | None, prior: Array | None) -> list[Array]:
        """Takes both frames' maps (B, h, w, C) from fine to coarse, and the heatmap (B, H, W, 1)."""
        merged = []
        for level, (x, width) in enumerate(zip(maps, self.widths, strict=True)):
            x = self._conv(f"current.{level}", x, width, size=1)
            if previous_maps is not None:
                x += self._conv(f"previous.{level}", previous_maps[level], width, size=1)
            if prior is not None:
                while prior.shape[1] > x.shape[1]:
                    prior = max_pool_2x2(prior)
                x += self._conv(f"prior.{level}", prior, width, size=3)
            merged.append(relu(self._conv(f"motion.{level}", relu(x), width, size=3)))
        return merged

    def _conv(self, name: str, x: Array, width: int, size: int) -> Array:
        conv = Conv(width, size, use_bias=False, kernel_init=TORCH_DEFAULT, name=f"{name}.conv")
        return self.norm(name=f"{name}.norm")(conv(x))
