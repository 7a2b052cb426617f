"""Which heads a model has, and what they compute."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.nn.activations import relu
from jaxtrain.nn.conv import conv2d, matmul

STRIDE, JOINTS = 4, 17
# In the order of the reports. `hm` has one channel for each class.
CHANNELS = {"hm": 0, "wh": 2, "reg": 2, "ltrb": 4, "hps": 2 * JOINTS, "hm_hp": JOINTS, "hp_offset": 2, "dep": 1}
CHANNELS |= {"dim": 3, "rot": 8, "amodel_offset": 2, "ltrb_amodal": 4, "tracking": 2, "nuscenes_att": 8, "velocity": 3}
CHANNELS |= {"dep_sec": 1, "rot_sec": 8}
CHOICES = {"ddd": ("dep", "dim", "rot", "amodel_offset"), "pose": ("hps", "hm_hp", "hp_offset")}
CHOICES |= {name: (name,) for name in ("tracking", "ltrb", "ltrb_amodal", "nuscenes_att", "velocity")}
HEAT_MAPS = ("hm", "hm_hp")
WITH_RADAR = ("velocity", "nuscenes_att", "dep_sec", "rot_sec")


def loss_weights(config: ConfigDict) -> dict[str, float]:
    """Of the heads that the model has."""
    chosen = {"hm", "wh", "reg", *(head for name in config.model.heads for head in CHOICES[name])}
    chosen |= {"dep_sec", "rot_sec"} if config.model.radar.enabled else set()
    given = config.loss.weights
    weights = {name: given["reg" if name == "hp_offset" else name.removesuffix("_sec")] for name in CHANNELS}
    return {name: weight for name, weight in weights.items() if weight and name in chosen}


class Head(NamedTuple):
    """A 3x3 convolution and 1x1 ones, with ReLU between them. Its outputs are float32."""

    layers: list[tuple[Array, Array]]  # Kernels and biases.

    def everywhere(self, features: Array) -> Array:
        return self._finished(conv2d(features, self.layers[0][0].astype(features.dtype)))

    def of_patches(self, patches: Array) -> Array:
        return self._finished(matmul(patches, lax.collapse(self.layers[0][0], 0, 3).astype(patches.dtype)))

    def _finished(self, x: Array) -> Array:
        for (_, bias), (kernel, _) in zip(self.layers, self.layers[1:], strict=False):
            x = matmul(relu(x + bias.astype(x.dtype)), kernel[0, 0].astype(x.dtype))
        return x + self.layers[-1][1]


def gathered(maps: Array, cells: Array) -> Array:
    """(B, H, W, C) at cells (B, K), which count row by row: (B, K, C)."""
    return jnp.take_along_axis(lax.collapse(maps, 1, 3), cells[..., None], 1, mode="clip")


def _patches(features: Array, cells: Array) -> Array:
    """(B, K, 9 * C): the neighbourhoods of cells (B, K)."""
    width = features.shape[2]
    around = (np.arange(3)[:, None] * (width + 2) + np.arange(3)).ravel()
    rows = (cells + 2 * (cells // width))[..., None] + around
    padded = jnp.pad(features, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return gathered(padded, rows.reshape(len(cells), -1)).reshape(*cells.shape, -1)


class Outputs(NamedTuple):
    """The loss and the decoder read most heads at a few cells only, so that is where those are computed."""

    maps: dict[str, Array]  # The heat maps, (B, H, W, C).
    at: Callable[[Array], dict[str, Array]]  # The other heads at cells (B, K): (B, K, C).

    def joined(self, other: "Outputs") -> "Outputs":
        return Outputs(self.maps | other.maps, lambda cells: self.at(cells) | other.at(cells))


def applied(heads: Mapping[str, Head], features: Array) -> Outputs:
    def at(cells: Array) -> dict[str, Array]:
        patches = _patches(features, cells)
        return {name: head.of_patches(patches) for name, head in heads.items() if name not in HEAT_MAPS}

    return Outputs({name: head.everywhere(features) for name, head in heads.items() if name in HEAT_MAPS}, at)


def from_maps(maps: Mapping[str, Array]) -> Outputs:
    """Of heads that have been computed everywhere."""
    heat = {name: x for name, x in maps.items() if name in HEAT_MAPS}
    return Outputs(heat, lambda cells: {name: gathered(x, cells) for name, x in maps.items() if name not in heat})


def metres(depth: Array) -> Array:
    """From the output of a depth head."""
    return 1 / (lax.logistic(depth) + 1e-6) - 1
