"""ResNet (He et al., 2016) as in torchvision, and ResNeSt (Zhang et al., 2020)."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.conv import conv2d
from jaxtrain.nn.layers import Conv
from jaxtrain.nn.norms import BatchNorm, Norm

_INIT = nn.initializers.variance_scaling(2, "fan_out", "normal")
_Conv = partial(Conv, use_bias=False, kernel_init=_INIT)
_RADIX = 2


def _max_pool(x: Array) -> Array:
    return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))


def _stages(x: Array, depths: tuple[int, ...], width: int, block: partial, dilated: bool = False) -> list[Array]:
    outputs = []
    for stage, depth in enumerate(depths):
        spread = dilated and stage == len(depths) - 1
        for index in range(depth):
            stride, own = 2 if stage and not (index or spread) else 1, {"dilation": 2} if spread and index else {}
            x = block(width * 2**stage, stride, name=f"layer{stage + 1}.{index}", **own)(x)
        outputs.append(x)
    return outputs


class _Block(nn.Module):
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
            y = _Conv(features, size, stride, self.dilation, name=f"conv{number}")(y if number == 1 else relu(y))
            y = self.norm(name=f"bn{number}")(y)
        if self.stride > 1 or y.shape[-1] != x.shape[-1]:
            x = self.norm(name="downsample.1")(_Conv(y.shape[-1], 1, self.stride, name="downsample.0")(x))
        return relu(x + y)


class ResNet(nn.Module):
    """Gives the output of each stage, at strides 4, 8, 16, ..."""

    depths: tuple[int, ...]
    bottleneck: bool = False
    width: int = 64
    norm: Norm = BatchNorm
    small_stem: bool = False  # One 3x3 convolution, for tiny images. The strides are then 1, 2, 4, ...
    dilated: bool = False  # The last stage dilates instead of striding.
    with_stem: bool = False  # The stem's output comes first.

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        size, stride = (3, 1) if self.small_stem else (7, 2)
        x = relu(self.norm(name="bn1")(_Conv(self.width, size, stride, name="conv1")(images)))
        block = partial(_Block, bottleneck=self.bottleneck, norm=self.norm)
        maps = _stages(x if self.small_stem else _max_pool(x), self.depths, self.width, block, self.dilated)
        return [x, *maps] if self.with_stem else maps


class _SplitAttention(nn.Module):
    """Convolves each half of the channels to the full width, and mixes the two results per channel."""

    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        kernel = self.param("conv.kernel", _INIT, (3, 3, width // _RADIX, _RADIX * width)).astype(x.dtype)
        halves = zip(jnp.split(x, _RADIX, axis=-1), jnp.split(kernel, _RADIX, axis=-1), strict=True)
        splits = relu(self.norm(name="bn0")(jnp.concatenate([conv2d(*half) for half in halves], axis=-1)))
        splits = splits.reshape(*x.shape[:3], _RADIX, width)
        summary = Conv(max(width // 2, 32), name="fc1")(splits.sum(3).mean((1, 2), keepdims=True))
        scores = Conv(_RADIX * width, name="fc2")(relu(self.norm(name="bn1")(summary)))
        shares = nn.softmax(scores.astype(jnp.float32).reshape(-1, 1, 1, _RADIX, width), axis=3)
        return (splits * shares.astype(x.dtype)).sum(3)


class _SplitAttentionBlock(nn.Module):
    width: int
    stride: int
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = relu(self.norm(name="bn1")(_Conv(self.width, name="conv1")(x)))
        y = _SplitAttention(self.norm, name="conv2")(y)
        if self.stride > 1:
            y = nn.avg_pool(y, (3, 3), (2, 2), ((1, 1), (1, 1)))
            x = nn.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False).astype(x.dtype)
        y = self.norm(name="bn3")(_Conv(4 * self.width, name="conv3")(y))
        if y.shape[-1] != x.shape[-1]:
            x = self.norm(name="downsample.2")(_Conv(y.shape[-1], name="downsample.1")(x))
        return relu(x + y)


class ResNeSt(nn.Module):
    """Gives the output of each stage, at strides 4, 8, 16, ..."""

    depths: tuple[int, ...]
    stem_width: int
    norm: Norm = BatchNorm

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        x = relu(self.norm(name="conv1.1")(_Conv(self.stem_width, 3, 2, name="conv1.0")(images)))
        x = relu(self.norm(name="conv1.4")(_Conv(self.stem_width, 3, name="conv1.3")(x)))
        x = relu(self.norm(name="bn1")(_Conv(2 * self.stem_width, 3, name="conv1.6")(x)))
        return _stages(_max_pool(x), self.depths, 64, partial(_SplitAttentionBlock, norm=self.norm))
