"""Hiera (Ryali et al., 2023), as SAM 2 uses it: a hierarchical vision transformer with windowed attention."""

import re
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.activations import gelu
from jaxtrain.nn.bicubic import bicubic
from jaxtrain.nn.fused_attention import maybe_fused_attention
from jaxtrain.nn.layers import Conv, Dropout, Linear
from jaxtrain.nn.norms import LayerNorm
from jaxtrain.nn.resize import max_pool_2x2
from jaxtrain.trees import Tensors

_EPSILON = 1e-6
_IN_SAM2 = re.compile(r"^(vision_encoder\.backbone|image_encoder\.trunk)\.")
_AUTHORS_NAMES = {
    ".norm": ".layer_norm",
    "patch_embed.proj.": "patch_embed.projection.",
    ".mlp.layers.0": ".mlp.proj_in",
    ".mlp.layers.1": ".mlp.proj_out",
}


@dataclass(frozen=True)
class HieraSize:
    width: int  # Of the first stage. It doubles with each further one, and so do the heads.
    heads: int
    depths: tuple[int, ...]  # Blocks in each stage.
    global_blocks: tuple[int, ...]  # Those that attend over the whole map, counted from 0 over all stages.
    windows: tuple[int, ...] = (8, 4, 14, 7)
    position_grid: int = 7  # The side of the learned position embedding.


SIZES = {
    "tiny": HieraSize(96, 1, (1, 2, 7, 2), (5, 7, 9)),
    "small": HieraSize(96, 1, (1, 2, 11, 2), (7, 10, 13)),
    "base_plus": HieraSize(112, 2, (2, 3, 16, 3), (12, 16, 20), position_grid=14),
    "large": HieraSize(144, 2, (2, 6, 36, 4), (23, 33, 43), windows=(8, 4, 16, 8)),
}


def _to_windows(x: Array, window: int) -> Array:
    """(B, H, W, C) -> (B * windows, window, window, C)."""
    batch, height, width, channels = x.shape
    tiles = x.reshape(batch, height // window, window, width // window, window, channels)
    return tiles.swapaxes(2, 3).reshape(-1, window, window, channels)


def _from_windows(windows: Array, batch: int, rows: int) -> Array:
    """Undoes `_to_windows` for a map that is `rows` windows high."""
    _, window, _, channels = windows.shape
    tiles = windows.reshape(batch, rows, -1, window, window, channels)
    return tiles.swapaxes(2, 3).reshape(batch, rows * window, -1, channels)


class _Attention(nn.Module):
    width: int
    heads: int
    window: int  # 0 attends over the whole map.
    halves: bool  # Whether the queries are pooled 2x2.
    fused: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, height, width, channels = x.shape
        project_in, project_out = Linear(3 * self.width, name="qkv"), Linear(self.width, name="proj")
        if not self.window:
            return project_out(self._attend(project_in(x)))
        margins = ((0, 0), (0, -height % self.window), (0, -width % self.window), (0, 0))
        is_padding = np.pad(np.zeros((1, height, width, 1), bool), margins, constant_values=True)
        if is_padding.any():
            # The original pads with zeros and then projects. Padding with the projection's bias saves that work.
            padded = jnp.where(is_padding, project_in(jnp.zeros(channels, x.dtype)), jnp.pad(project_in(x), margins))
            windows = _to_windows(padded, self.window)
        else:
            windows = project_in(_to_windows(x, self.window))
        attended = _from_windows(self._attend(windows), batch, rows=is_padding.shape[1] // self.window)
        stride = 2 if self.halves else 1
        return project_out(attended[:, : height // stride, : width // stride])

    @nn.nowrap
    def _attend(self, qkv: Array) -> Array:
        query, key, value = jnp.split(qkv, 3, axis=-1)
        return maybe_fused_attention(max_pool_2x2(query) if self.halves else query, key, value, self.heads, self.fused)


class _Block(nn.Module):
    width: int
    heads: int
    window: int
    halves: bool
    drop_path: float
    fused: bool

    @nn.compact
    def __call__(self, x: Array, keys: Array | None) -> Array:
        normalised = LayerNorm(_EPSILON, name="layer_norm1")(x)
        if self.halves:
            x = max_pool_2x2(Linear(self.width, name="proj")(normalised))
        attended = _Attention(self.width, self.heads, self.window, self.halves, self.fused, name="attn")(normalised)
        x += Dropout(self.drop_path, (1, 2, 3), name="drop_attention")(attended, keys)
        hidden = gelu(Linear(4 * self.width, name="mlp.proj_in")(LayerNorm(_EPSILON, name="layer_norm2")(x)))
        return x + Dropout(self.drop_path, (1, 2, 3), name="drop_mlp")(
            Linear(self.width, name="mlp.proj_out")(hidden), keys
        )


class Hiera(nn.Module):
    """Maps normalised images (B, H, W, 3), with sides that are multiples of 32, to maps at strides 4, 8, 16 and 32."""

    size: HieraSize
    drop_path: float = 0.0  # Of the last block. It rises linearly from 0 in the first.
    fused_attention: bool = False
    stages: int = 4
    multiple = 32

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        size = self.size
        x = Conv(size.width, 7, stride=4, name="patch_embed.projection")(images)
        x += self._position_embedding(x.shape[1:3]).astype(x.dtype)
        drop_rates = np.linspace(0, self.drop_path, sum(size.depths)).tolist()
        maps = []
        for stage, depth in enumerate(size.depths[: self.stages]):
            for place in range(depth):
                index = sum(size.depths[:stage]) + place
                halves = stage > 0 and place == 0
                window = 0 if index in size.global_blocks else size.windows[stage - 1 if halves else stage]
                shape = size.width << stage, size.heads << stage, window, halves
                x = _Block(*shape, drop_rates[index], self.fused_attention, name=f"blocks.{index}")(x, keys)
            maps.append(x)
        return maps

    def _position_embedding(self, grid: tuple[int, ...]) -> Array:
        """Returns (1, h, w, C): a coarse embedding stretched over the grid, plus one of a window that is tiled."""
        width, side, window = self.size.width, self.size.position_grid, self.size.windows[0]
        coarse = self.param("pos_embed", nn.initializers.zeros, (1, width, side, side))
        of_window = self.param("pos_embed_window", nn.initializers.zeros, (1, width, window, window))
        tiled = jnp.tile(of_window, (1, 1, grid[0] // window, grid[1] // window))
        return jnp.moveaxis(bicubic(coarse, grid, axes=(2, 3)) + tiled, 1, -1)


def from_sam2(tensors: Tensors) -> Tensors:
    """Takes the encoder out of SAM 2's weights, under the hub's names or the authors'. Other names stay as they are."""
    renamed = {}
    for name, tensor in tensors.items():
        if name.startswith("image_encoder.trunk."):
            for authors, own in _AUTHORS_NAMES.items():
                name = name.replace(authors, own)
        renamed[_IN_SAM2.sub("", name)] = tensor
    return renamed
