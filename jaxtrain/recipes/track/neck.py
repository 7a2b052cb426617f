"""Merging the backbone's maps into one at stride 4."""

from functools import partial
from itertools import product

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.deformable import DeformableConv
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import Norm

# Each kind of node, with the last kernel of one that GradNorm looks at.
NODES = {"dcn": "conv.conv_offset_mask.kernel", "conv": "conv.0.kernel", "gcn": "gcr.1.kernel"}


def _bilinear(key: Array, shape: tuple[int, ...]) -> Array:
    side = 1 - abs(2 * jnp.arange(shape[0]) + 1 - shape[0]) / shape[0]
    return jnp.broadcast_to(jnp.outer(side, side)[..., None, None], shape)


def upsampled(x: Array, kernel: Array) -> Array:
    """A depthwise transposed convolution: (B, H, W, C) and (2f, 2f, 1, C) -> (B, fH, fW, C).

    Each block of f by f outputs takes one quarter of the kernel from each of four neighbouring inputs.
    """
    (batch, height, width, channels), factor = x.shape, len(kernel) // 2
    padded, quarters = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), kernel.reshape(2, factor, 2, 1, factor, channels)
    first, *others = (
        padded[:, 1 - row : height + 2 - row, None, 1 - column : width + 2 - column, None] * quarters[row, :, column]
        for row, column in product((0, 1), (0, 1))
    )
    inner = slice(factor // 2, -factor // 2)
    return sum(others, first).reshape(batch, (height + 1) * factor, -1, channels)[:, inner, inner]


class _Node(nn.Module):
    kind: str
    width: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.kind == "dcn":
            return relu(self.norm(name="actf.0")(DeformableConv(self.width, name="conv")(x)))
        if self.kind == "conv":
            x = Conv(self.width, use_bias=False, kernel_init=TORCH_DEFAULT, name="conv.0")(x)
            return relu(self.norm(name="conv.1")(x))
        line = partial(nn.Conv, self.width, use_bias=False, kernel_init=TORCH_DEFAULT, dtype=x.dtype)
        left = line((1, 7), name="gcl.1")(line((7, 1), name="gcl.0")(x))
        return relu(self.norm(name="act.0")(left + line((7, 1), name="gcr.1")(line((1, 7), name="gcr.0")(x))))


class Aggregation(nn.Module):
    """Brings each map to the size and width of the first, and merges it with the one before."""

    kind: str
    norm: Norm

    @nn.compact
    def __call__(self, maps: list[Array]) -> list[Array]:
        merged, (_, height, _, width) = maps[:1], maps[0].shape
        node = partial(_Node, self.kind, width, self.norm)
        for number, x in enumerate(maps[1:], 1):
            side = 2 * height // x.shape[1]
            kernel = self.param(f"up_{number}.kernel", _bilinear, (side, side, 1, width)).astype(x.dtype)
            merged.append(node(name=f"node_{number}")(upsampled(node(name=f"proj_{number}")(x), kernel) + merged[-1]))
        return merged


class Upward(nn.Module):
    """From maps at strides 4, 8, 16, ..., one for each stride but the last that has seen all coarser ones."""

    kind: str
    norm: Norm

    @nn.compact
    def __call__(self, maps: list[Array]) -> list[Array]:
        merged, outputs = maps[-1:], list[Array]()
        for number, finer in enumerate(maps[-2::-1]):
            merged = Aggregation(self.kind, self.norm, name=f"ida_{number}")([finer, *merged])
            outputs.insert(0, merged[-1])
        return outputs
