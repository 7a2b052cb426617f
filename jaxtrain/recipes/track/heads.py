"""The prediction heads: which ones a config selects, and how they are evaluated.

Heads have CenterTrack's names, which `configs/track.py` explains under `loss.weights`. A cell is a position of the
output grid, given as `row * width + column`.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.nn.activations import relu
from jaxtrain.nn.conv import conv2d, matmul

STRIDE = 4  # Pixels of the input for each cell of the output grid.
JOINT_COUNT = 17
# The output channels of each head. Heads are created and reported in this order.
HEAD_CHANNELS = {
    "hm": None,  # It has one channel for each class.
    "wh": 2,
    "reg": 2,
    "ltrb": 4,
    "hps": 2 * JOINT_COUNT,
    "hm_hp": JOINT_COUNT,
    "hp_offset": 2,
    "dep": 1,
    "dim": 3,
    "rot": 8,
    "amodel_offset": 2,
    "ltrb_amodal": 4,
    "tracking": 2,
    "nuscenes_att": 8,
    "velocity": 3,
    "dep_sec": 1,
    "rot_sec": 8,
}
# The heads that each entry of `model.heads` adds.
HEAD_GROUPS = {
    "ddd": ("dep", "dim", "rot", "amodel_offset"),
    "pose": ("hps", "hm_hp", "hp_offset"),
    "tracking": ("tracking",),
    "ltrb": ("ltrb",),
    "ltrb_amodal": ("ltrb_amodal",),
    "nuscenes_att": ("nuscenes_att",),
    "velocity": ("velocity",),
}
HEATMAP_HEADS = ("hm", "hm_hp")
BOX_3D_HEADS = frozenset({"dep", "dim", "rot"})  # A 3D box needs all three.
SECONDARY_HEADS = ("velocity", "nuscenes_att", "dep_sec", "rot_sec")  # In CenterFusion, these also read the radar.
_WEIGHT_KEYS = {"hp_offset": "reg", "dep_sec": "dep", "rot_sec": "rot"}  # These heads share another's loss weight.


def head_weights(config: ConfigDict) -> dict[str, float]:
    """Returns the loss weight of each head that the model has. A weight of 0 removes its head."""
    selected = {"hm", "wh", "reg"}
    for group in config.model.heads:
        selected.update(HEAD_GROUPS[group])
    if config.model.radar.enabled:
        selected.update(("dep_sec", "rot_sec"))
    weights = {head: config.loss.weights[_WEIGHT_KEYS.get(head, head)] for head in HEAD_CHANNELS if head in selected}
    return {head: weight for head, weight in weights.items() if weight}


class Head(NamedTuple):
    """A 3x3 convolution followed by 1x1 convolutions, with ReLUs between them. Its outputs are float32."""

    layers: list[tuple[Array, Array]]  # The kernel and the bias of each convolution.

    def apply_dense(self, features: Array) -> Array:
        """Computes the head at every cell of the features (B, H, W, C)."""
        kernel, _ = self.layers[0]
        return self._apply_remaining_layers(conv2d(features, kernel.astype(features.dtype)))

    def apply_to_patches(self, patches: Array) -> Array:
        """Computes the head at K cells, from their 3x3 neighbourhoods (B, K, 9 * C)."""
        kernel, _ = self.layers[0]
        return self._apply_remaining_layers(matmul(patches, lax.collapse(kernel, 0, 3).astype(patches.dtype)))

    def _apply_remaining_layers(self, x: Array) -> Array:
        """Continues from the first convolution's output, to which its bias has not yet been added."""
        for (_, bias), (next_kernel, _) in pairwise(self.layers):
            x = matmul(relu(x + bias.astype(x.dtype)), next_kernel[0, 0].astype(x.dtype))
        _, last_bias = self.layers[-1]
        return x + last_bias


class Outputs(NamedTuple):
    """The outputs of all heads.

    The loss and the decoder read the regression heads at a few cells only, so those heads are computed on demand.
    """

    heatmaps: dict[str, Array]  # (B, H, W, C) by head.
    at: Callable[[Array], dict[str, Array]]  # Maps cells (B, K) to each regression head's values (B, K, C).

    @classmethod
    def from_heads(cls, heads: Mapping[str, Head], features: Array) -> "Outputs":
        """Applies the heads to features (B, H, W, C)."""

        def at(cells: Array) -> dict[str, Array]:
            patches = _gather_patches(features, cells)
            return {name: head.apply_to_patches(patches) for name, head in heads.items() if name not in HEATMAP_HEADS}

        return cls({name: head.apply_dense(features) for name, head in heads.items() if name in HEATMAP_HEADS}, at)

    @classmethod
    def from_maps(cls, maps: Mapping[str, Array]) -> "Outputs":
        """Wraps the outputs (B, H, W, C) of heads that have already been computed at every cell."""

        def at(cells: Array) -> dict[str, Array]:
            return {name: gather_cells(values, cells) for name, values in maps.items() if name not in HEATMAP_HEADS}

        return cls({name: values for name, values in maps.items() if name in HEATMAP_HEADS}, at)

    def merge(self, other: "Outputs") -> "Outputs":
        """Returns the outputs of both sets of heads."""
        return Outputs(self.heatmaps | other.heatmaps, lambda cells: self.at(cells) | other.at(cells))


def gather_cells(maps: Array, cells: Array) -> Array:
    """Returns the values (B, K, C) of maps (B, H, W, C) at cells (B, K)."""
    return jnp.take_along_axis(lax.collapse(maps, 1, 3), cells[..., None], 1, mode="clip")


def _gather_patches(features: Array, cells: Array) -> Array:
    """Returns the zero-padded 3x3 neighbourhoods (B, K, 9 * C) of cells (B, K)."""
    width = features.shape[2]
    padded = jnp.pad(features, ((0, 0), (1, 1), (1, 1), (0, 0)))
    # Each padded row is two cells longer, and a patch's top left corner has the row and column of its unpadded cell.
    top_left = cells + 2 * (cells // width)
    offsets = (np.arange(3)[:, None] * (width + 2) + np.arange(3)).ravel()
    patch_cells = top_left[..., None] + offsets
    return gather_cells(padded, patch_cells.reshape(len(cells), -1)).reshape(*cells.shape, -1)


def decode_depth(outputs: Array) -> Array:
    """Converts the outputs of a depth head to metres."""
    return 1 / (lax.logistic(outputs) + 1e-6) - 1
