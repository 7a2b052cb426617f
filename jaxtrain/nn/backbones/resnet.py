"""ResNet (He et al., 2016) as in torchvision, and ResNeSt (Zhang et al., 2020)."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.conv import conv2d
from jaxtrain.nn.layers import Conv
from jaxtrain.nn.norms import BatchNorm, Norm
from jaxtrain.nn.resize import max_pool_3x3

_INIT = nn.initializers.variance_scaling(2, "fan_out", "normal")
_Conv = partial(Conv, use_bias=False, kernel_init=_INIT)
_RADIX = 2


def _run_stages(
    x: Array, depths: tuple[int, ...], width: int, make_block: Callable[..., nn.Module], dilate_last: bool = False
) -> list[Array]:
    """Returns the output of each stage. Every stage after the first doubles the width and halves the resolution."""
    outputs = []
    for stage, depth in enumerate(depths):
        is_dilated = dilate_last and stage == len(depths) - 1
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 and not is_dilated else 1
            # As in torchvision, the block that loses its stride is not dilated itself.
            options = {"dilation": 2} if is_dilated and index > 0 else {}
            x = make_block(width * 2**stage, stride, name=f"layer{stage + 1}.{index}", **options)(x)
        outputs.append(x)
    return outputs


class _Block(nn.Module):
    """A basic or a bottleneck residual block."""

    width: int
    stride: int
    bottleneck: bool
    norm: Norm
    dilation: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, (features, size, stride) in enumerate(layers, 1):
            if number > 1:
                y = relu(y)
            y = _Conv(features, size, stride, self.dilation, name=f"conv{number}")(y)
            y = self.norm(name=f"bn{number}")(y)
        shortcut = x
        if self.stride > 1 or y.shape[-1] != x.shape[-1]:
            shortcut = _Conv(y.shape[-1], stride=self.stride, name="downsample.0")(shortcut)
            shortcut = self.norm(name="downsample.1")(shortcut)
        return relu(shortcut + y)


class ResNet(nn.Module):
    """A backbone that returns the output of each stage, at strides 4, 8, 16, ..."""

    depths: tuple[int, ...]  # The number of blocks in each stage.
    bottleneck: bool = False
    width: int = 64
    norm: Norm = BatchNorm
    small_stem: bool = False  # Whether the stem is one 3x3 convolution, as for CIFAR. The strides are then 1, 2, 4, ...
    dilated: bool = False  # Whether the last stage uses dilation instead of a stride.
    with_stem: bool = False  # Whether the stem's output, before pooling, is returned in front of the others.

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        size, stride = (3, 1) if self.small_stem else (7, 2)
        stem = relu(self.norm(name="bn1")(_Conv(self.width, size, stride, name="conv1")(images)))
        x = stem if self.small_stem else max_pool_3x3(stem)
        make_block = partial(_Block, bottleneck=self.bottleneck, norm=self.norm)
        outputs = _run_stages(x, self.depths, self.width, make_block, dilate_last=self.dilated)
        return [stem, *outputs] if self.with_stem else outputs


class _SplitAttention(nn.Module):
    """Split attention, which convolves each half of the channels to the full width, and mixes them by a softmax."""

    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        kernel = self.param("conv.kernel", _INIT, (3, 3, width // _RADIX, _RADIX * width)).astype(x.dtype)
        groups = zip(jnp.split(x, _RADIX, axis=-1), jnp.split(kernel, _RADIX, axis=-1), strict=True)
        splits = jnp.concatenate([conv2d(group, group_kernel) for group, group_kernel in groups], axis=-1)
        splits = relu(self.norm(name="bn0")(splits)).reshape(*x.shape[:3], _RADIX, width)

        pooled = splits.sum(3).mean((1, 2), keepdims=True)
        hidden = relu(self.norm(name="bn1")(Conv(max(width // 2, 32), name="fc1")(pooled)))
        scores = Conv(_RADIX * width, name="fc2")(hidden)
        weights = nn.softmax(scores.astype(jnp.float32).reshape(-1, 1, 1, _RADIX, width), axis=3)
        return (splits * weights.astype(x.dtype)).sum(3)


class _SplitAttentionBlock(nn.Module):
    """ResNeSt's bottleneck block, which downsamples by average pooling."""

    width: int
    stride: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = relu(self.norm(name="bn1")(_Conv(self.width, name="conv1")(x)))
        y = _SplitAttention(self.norm, name="conv2")(y)
        shortcut = x
        if self.stride > 1:
            y = nn.avg_pool(y, (3, 3), (2, 2), ((1, 1), (1, 1)))
            shortcut = nn.avg_pool(shortcut, (2, 2), (2, 2), "SAME", count_include_pad=False).astype(x.dtype)
        y = self.norm(name="bn3")(_Conv(4 * self.width, name="conv3")(y))
        if y.shape[-1] != x.shape[-1]:
            shortcut = self.norm(name="downsample.2")(_Conv(y.shape[-1], name="downsample.1")(shortcut))
        return relu(shortcut + y)


class ResNeSt(nn.Module):
    """A backbone that returns the output of each stage, at strides 4, 8, 16, ..."""

    depths: tuple[int, ...]  # The number of blocks in each stage.
    stem_width: int
    norm: Norm = BatchNorm

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        x = relu(self.norm(name="conv1.1")(_Conv(self.stem_width, 3, 2, name="conv1.0")(images)))
        x = relu(self.norm(name="conv1.4")(_Conv(self.stem_width, 3, name="conv1.3")(x)))
        x = relu(self.norm(name="bn1")(_Conv(2 * self.stem_width, 3, name="conv1.6")(x)))
        return _run_stages(max_pool_3x3(x), self.depths, 64, partial(_SplitAttentionBlock, norm=self.norm))
