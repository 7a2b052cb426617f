"""The Swin Transformer (Liu et al., 2021), as used for dense prediction. Sides must be multiples of 16."""

import re
from collections.abc import Mapping

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.attention import global_attention
from jaxtrain.nn.conv import matmul
from jaxtrain.nn.layers import Dropout, Linear, fan_in_bias
from jaxtrain.nn.norms import LayerNorm

_WINDOW, _SHIFT, _HEAD_SIZE, _PATCH = 7, 3, 32, 4
_DROP_PATH_PER_BLOCK = 0.3 / 23  # Rises over the 24 blocks of the classifier.
_INIT = nn.initializers.truncated_normal(0.02)


def _relative_position_index() -> np.ndarray:
    """(49, 49): the row of the bias table for each query and key of a window."""
    y, x = np.divmod(np.arange(_WINDOW**2, dtype=np.int32), _WINDOW)
    return (y[:, None] - y + _WINDOW - 1) * (2 * _WINDOW - 1) + x[:, None] - x + _WINDOW - 1


RELATIVE_POSITION_INDEX = _relative_position_index()


def _tiles(x: Array, side: int) -> Array:
    """(B, H, W, C) -> (B, H / side, W / side, side, side, C)."""
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // side, side, width // side, side, channels).swapaxes(2, 3)


def _region_bias(height: int, width: int) -> Array:
    """(windows, 1, 49, 49): keeps apart the tokens that only the roll brought into one window."""
    rows, columns = (np.digitize(np.arange(side), [side - _WINDOW, side - _SHIFT]) for side in (height, width))
    regions = _tiles(jnp.asarray(3 * rows[:, None] + columns)[None, :, :, None], _WINDOW).reshape(-1, 1, _WINDOW**2)
    return -100.0 * (regions[..., None] != regions[..., None, :])


class _WindowAttention(nn.Module):
    shift: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, height, width, channels = x.shape
        heads = channels // _HEAD_SIZE
        table = self.param("relative_position_bias_table", _INIT, ((2 * _WINDOW - 1) ** 2, heads))
        # Stored only because the original's checkpoints hold it.
        self.variable("constants", "relative_position_index", jnp.asarray, RELATIVE_POSITION_INDEX)
        padded = jnp.pad(x, ((0, 0), (0, -height % _WINDOW), (0, -width % _WINDOW), (0, 0)))
        windows = _tiles(jnp.roll(padded, (-self.shift, -self.shift), (1, 2)), _WINDOW)

        bias = table[RELATIVE_POSITION_INDEX].transpose(2, 0, 1)[None]
        if self.shift:
            bias += jnp.tile(_region_bias(*padded.shape[1:3]), (batch, 1, 1, 1))
        query, key, value = jnp.split(
            Linear(3 * channels, name="qkv")(windows.reshape(-1, _WINDOW**2, channels)), 3, -1
        )
        attended = Linear(channels, name="proj")(global_attention(query, key, value, heads, bias))
        joined = attended.reshape(windows.shape).swapaxes(2, 3).reshape(padded.shape)
        return jnp.roll(joined, (self.shift, self.shift), (1, 2))[:, :height, :width]


class _Block(nn.Module):
    shift: int
    drop_path: float

    @nn.compact
    def __call__(self, x: Array, keys: Array | None) -> Array:
        attended = _WindowAttention(self.shift, name="attn")(LayerNorm(name="norm1")(x))
        x += Dropout(self.drop_path, (1, 2, 3))(attended, keys)
        hidden = nn.gelu(Linear(4 * x.shape[-1], name="mlp.fc1")(LayerNorm(name="norm2")(x)), approximate=False)
        return x + Dropout(self.drop_path, (1, 2, 3))(Linear(x.shape[-1], name="mlp.fc2")(hidden), keys)


class _Merge(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        tiles = _tiles(x, 2).swapaxes(3, 4)  # Column-major within a tile.
        joined = LayerNorm(name="norm")(tiles.reshape(*tiles.shape[:3], -1))
        return matmul(joined, self.param("reduction.kernel", _INIT, (4 * x.shape[-1], 2 * x.shape[-1])).astype(x.dtype))


class _PatchEmbedding(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        kernel = self.param("kernel", _INIT, (_PATCH, _PATCH, 3, self.width))
        embedded = jnp.tensordot(_tiles(images, _PATCH), kernel.astype(images.dtype), 3)
        return embedded + fan_in_bias(self, kernel).astype(images.dtype)


class Swin(nn.Module):
    """Gives the normalised output of each stage, at strides 4, 8 and 16. The defaults are Swin-B's."""

    depths: tuple[int, ...] = (2, 2, 18)
    width: int = 128

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        x = LayerNorm(name="patch_embed.norm")(_PatchEmbedding(self.width, name="patch_embed.proj")(images))
        outputs = []
        for stage, depth in enumerate(self.depths):
            if stage:
                x = _Merge(name=f"layers.{stage - 1}.downsample")(x)
            for index in range(depth):
                drop_path = _DROP_PATH_PER_BLOCK * (sum(self.depths[:stage]) + index)
                x = _Block(_SHIFT * (index % 2), drop_path, name=f"layers.{stage}.blocks.{index}")(x, keys)
            outputs.append(LayerNorm(name=f"norm{stage}")(x))
        return outputs


def with_original_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """timm merges at the start of a stage, the authors at the end of the one before."""
    if "layers.0.downsample.reduction.weight" in tensors:
        return dict(tensors)
    earlier = re.compile(r"(?<=^layers\.)\d(?=\.downsample)")
    return {earlier.sub(lambda stage: str(int(stage[0]) - 1), name): tensor for name, tensor in tensors.items()}
