"""DLA's upsampling neck, which merges the backbone's feature maps into one at stride 4."""

from functools import partial
from itertools import product

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.deformable import DeformableConv
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import Norm

# Each kind of node, with the name of its last kernel. GradNorm compares gradients at that kernel.
NODE_KERNELS = {"dcn": "conv.conv_offset_mask.kernel", "conv": "conv.0.kernel", "gcn": "gcr.1.kernel"}


def _bilinear_init(key: Array, shape: tuple[int, ...]) -> Array:
    """Initialises a transposed convolution's kernel to bilinear interpolation."""
    size = shape[0]
    triangle = 1 - abs(2 * jnp.arange(size) + 1 - size) / size
    return jnp.broadcast_to(jnp.outer(triangle, triangle)[..., None, None], shape)


def _depthwise_conv_transpose(x: Array, kernel: Array) -> Array:
    """Upsamples (B, H, W, C) to (B, fH, fW, C) with a kernel (2f, 2f, 1, C).

    Each f by f block of outputs is a sum over four neighbouring inputs, each times one quarter of the kernel.
    """
    batch_size, height, width, channels = x.shape
    factor = len(kernel) // 2
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    quarters = kernel.reshape(2, factor, 2, 1, factor, channels)
    terms = []
    for row, column in product((0, 1), (0, 1)):
        neighbours = padded[:, 1 - row : height + 2 - row, None, 1 - column : width + 2 - column, None]
        terms.append(neighbours * quarters[row, :, column])
    blocks = sum(terms[1:], terms[0])  # (B, H + 1, f, W + 1, f, C)
    inner = slice(factor // 2, -factor // 2)
    return blocks.reshape(batch_size, (height + 1) * factor, -1, channels)[:, inner, inner]


class _Node(nn.Module):
    """A deformable (`dcn`), 1x1 (`conv`) or global (`gcn`) convolution, followed by a norm and a ReLU."""

    kind: str
    width: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.kind == "dcn":
            x = DeformableConv(self.width, name="conv")(x)
            return relu(self.norm(name="actf.0")(x))
        if self.kind == "conv":
            x = Conv(self.width, use_bias=False, kernel_init=TORCH_DEFAULT, name="conv.0")(x)
            return relu(self.norm(name="conv.1")(x))
        conv = partial(nn.Conv, self.width, use_bias=False, kernel_init=TORCH_DEFAULT, dtype=x.dtype)
        left = conv((7, 1), name="gcl.0")(x)
        left = conv((1, 7), name="gcl.1")(left)
        right = conv((1, 7), name="gcr.0")(x)
        right = conv((7, 1), name="gcr.1")(right)
        return relu(self.norm(name="act.0")(left + right))


class IdaUp(nn.Module):
    """Iterative deep aggregation (Yu et al., 2018)."""

    node_kind: str
    norm: Norm

    @nn.compact
    def __call__(self, maps: list[Array]) -> list[Array]:
        """Brings each map to the resolution and channels of the first, and merges it with the result before it."""
        _, height, _, channels = maps[0].shape
        node = partial(_Node, self.node_kind, channels, self.norm)
        merged = [maps[0]]
        for number, x in enumerate(maps[1:], 1):
            kernel_size = 2 * height // x.shape[1]
            kernel_shape = (kernel_size, kernel_size, 1, channels)
            kernel = self.param(f"up_{number}.kernel", _bilinear_init, kernel_shape).astype(x.dtype)
            upsampled = _depthwise_conv_transpose(node(name=f"proj_{number}")(x), kernel)
            merged.append(node(name=f"node_{number}")(upsampled + merged[-1]))
        return merged


class DlaUp(nn.Module):
    """Repeats iterative deep aggregation from the coarsest map to the finest."""

    node_kind: str
    norm: Norm

    @nn.compact
    def __call__(self, maps: list[Array]) -> list[Array]:
        """Takes maps at strides 4, 8, 16, ..., and returns each but the last, merged with all coarser ones."""
        *finer_maps, coarsest = maps
        merged = [coarsest]
        outputs: list[Array] = []
        for number, finer in enumerate(reversed(finer_maps)):
            merged = IdaUp(self.node_kind, self.norm, name=f"ida_{number}")([finer, *merged])
            outputs.insert(0, merged[-1])
        return outputs
