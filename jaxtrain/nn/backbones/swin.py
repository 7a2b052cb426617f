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

_WINDOW = 7
_SHIFT = 3
_HEAD_SIZE = 32
_PATCH = 4
_DROP_PATH_PER_BLOCK = 0.3 / 23  # Stochastic depth rises linearly to 0.3 over the 24 blocks of the full classifier.
_INIT = nn.initializers.truncated_normal(0.02)


def _relative_position_index() -> np.ndarray:
    """Returns the row (49, 49) of the relative position bias table for each query and key of a window."""
    y, x = np.divmod(np.arange(_WINDOW**2, dtype=np.int32), _WINDOW)
    row_offsets = y[:, None] - y + _WINDOW - 1
    column_offsets = x[:, None] - x + _WINDOW - 1
    return row_offsets * (2 * _WINDOW - 1) + column_offsets


RELATIVE_POSITION_INDEX = _relative_position_index()


def _partition(x: Array, side: int) -> Array:
    """Cuts (B, H, W, C) into square windows (B, H / side, W / side, side, side, C)."""
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // side, side, width // side, side, channels).swapaxes(2, 3)


def _shifted_window_mask(height: int, width: int) -> Array:
    """Returns a bias (windows, 1, 49, 49) that separates the tokens that only the cyclic shift put into one window."""
    rows, columns = (np.digitize(np.arange(side), [side - _WINDOW, side - _SHIFT]) for side in (height, width))
    region_map = jnp.asarray(3 * rows[:, None] + columns)[None, :, :, None]
    regions = _partition(region_map, _WINDOW).reshape(-1, 1, _WINDOW**2)
    return -100.0 * (regions[..., None] != regions[..., None, :])


class _WindowAttention(nn.Module):
    shift: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, height, width, channels = x.shape
        heads = channels // _HEAD_SIZE
        bias_table = self.param("relative_position_bias_table", _INIT, ((2 * _WINDOW - 1) ** 2, heads))
        # The index is a variable only because the original's checkpoints hold it.
        self.variable("constants", "relative_position_index", jnp.asarray, RELATIVE_POSITION_INDEX)
        padded = jnp.pad(x, ((0, 0), (0, -height % _WINDOW), (0, -width % _WINDOW), (0, 0)))
        windows = _partition(jnp.roll(padded, (-self.shift, -self.shift), (1, 2)), _WINDOW)

        bias = bias_table[RELATIVE_POSITION_INDEX].transpose(2, 0, 1)[None]
        if self.shift:
            bias += jnp.tile(_shifted_window_mask(*padded.shape[1:3]), (batch, 1, 1, 1))
        tokens = windows.reshape(-1, _WINDOW**2, channels)
        query, key, value = jnp.split(Linear(3 * channels, name="qkv")(tokens), 3, -1)
        attended = Linear(channels, name="proj")(global_attention(query, key, value, heads, bias))
        merged = attended.reshape(windows.shape).swapaxes(2, 3).reshape(padded.shape)
        return jnp.roll(merged, (self.shift, self.shift), (1, 2))[:, :height, :width]


class _Block(nn.Module):
    shift: int
    drop_path: float

    @nn.compact
    def __call__(self, x: Array, keys: Array | None) -> Array:
        attended = _WindowAttention(self.shift, name="attn")(LayerNorm(name="norm1")(x))
        x += Dropout(self.drop_path, shared_axes=(1, 2, 3))(attended, keys)
        channels = x.shape[-1]
        hidden = Linear(4 * channels, name="mlp.fc1")(LayerNorm(name="norm2")(x))
        update = Linear(channels, name="mlp.fc2")(nn.gelu(hidden, approximate=False))
        return x + Dropout(self.drop_path, shared_axes=(1, 2, 3))(update, keys)


class _PatchMerging(nn.Module):
    """The downsampling layer, from (B, H, W, C) to (B, H / 2, W / 2, 2C)."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        patches = _partition(x, 2).swapaxes(3, 4)  # The original concatenates each 2x2 patch in column-major order.
        merged = LayerNorm(name="norm")(patches.reshape(*patches.shape[:3], -1))
        kernel = self.param("reduction.kernel", _INIT, (4 * channels, 2 * channels))
        return matmul(merged, kernel.astype(x.dtype))


class _PatchEmbedding(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        kernel = self.param("kernel", _INIT, (_PATCH, _PATCH, 3, self.width))
        embedded = jnp.tensordot(_partition(images, _PATCH), kernel.astype(images.dtype), 3)
        return embedded + fan_in_bias(self, kernel).astype(images.dtype)


class Swin(nn.Module):
    """A backbone that returns the normalised output of each stage, at strides 4, 8, 16, ... The default is Swin-B."""

    depths: tuple[int, ...] = (2, 2, 18, 2)
    width: int = 128

    @property
    def multiple(self) -> int:
        return 2 ** (len(self.depths) + 1)

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        x = LayerNorm(name="patch_embed.norm")(_PatchEmbedding(self.width, name="patch_embed.proj")(images))
        outputs = []
        for stage, depth in enumerate(self.depths):
            if stage > 0:
                x = _PatchMerging(name=f"layers.{stage - 1}.downsample")(x)
            for index in range(depth):
                drop_path = _DROP_PATH_PER_BLOCK * (sum(self.depths[:stage]) + index)
                shift = _SHIFT if index % 2 else 0
                x = _Block(shift, drop_path, name=f"layers.{stage}.blocks.{index}")(x, keys)
            outputs.append(LayerNorm(name=f"norm{stage}")(x))
        return outputs


def with_original_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames the tensors of timm's Swin, which counts patch merging to the following stage, to the original's."""
    # A classifier's final norm is that of the fourth stage.
    tensors = {re.sub(r"^norm\.", "norm3.", name): tensor for name, tensor in tensors.items()}
    if "layers.0.downsample.reduction.weight" in tensors:
        return tensors

    def to_previous_stage(name: str) -> str:
        return re.sub(r"^layers\.(\d)\.downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample", name)

    return {to_previous_stage(name): tensor for name, tensor in tensors.items()}
