"""MobileNetV2 (Sandler et al., 2018), with its last stride replaced by dilation."""

from collections.abc import Mapping

import flax.linen as nn
import numpy as np
from jax import Array

from jaxtrain.nn.activations import relu6
from jaxtrain.nn.layers import Conv
from jaxtrain.nn.norms import BatchNorm, Norm

# Expansion, width, number of blocks, and the stride of the first of them.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 1), (6, 320, 1, 1))
_FIRST_DILATED_BLOCK = 15
_OUTPUT_BLOCKS = (3, 6, 13)
_INIT = nn.initializers.variance_scaling(2, "fan_in", "normal")


class _ConvNormReLU6(nn.Module):
    norm: Norm
    features: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    depthwise: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = Conv(self.features, self.size, self.stride, self.dilation, self.depthwise, False, _INIT, name="0")
        return relu6(self.norm(name="1")(conv(x)))


class _InvertedResidual(nn.Module):
    norm: Norm
    features: int
    expansion: int
    stride: int
    dilation: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        names = (f"conv.{index}" for index in range(4))
        hidden = x.shape[-1] * self.expansion
        y = _ConvNormReLU6(self.norm, hidden, name=next(names))(x) if self.expansion > 1 else x
        y = _ConvNormReLU6(self.norm, hidden, 3, self.stride, self.dilation, depthwise=True, name=next(names))(y)
        y = Conv(self.features, use_bias=False, name=next(names))(y)
        y = self.norm(name=next(names))(y)
        return x + y if self.stride == 1 and x.shape[-1] == self.features else y


class MobileNetV2(nn.Module):
    """Gives maps of 24, 32, 96 and 1280 channels at strides 4, 8, 16 and 16."""

    norm: Norm = BatchNorm

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        maps = [_ConvNormReLU6(self.norm, 32, 3, 2, name="features.0")(images)]
        for expansion, width, blocks, stride in _STAGES:
            for index in range(blocks):
                dilation = 2 if len(maps) >= _FIRST_DILATED_BLOCK else 1
                settings = width, expansion, 1 if index else stride, dilation
                maps.append(_InvertedResidual(self.norm, *settings, name=f"features.{len(maps)}")(maps[-1]))
        top = _ConvNormReLU6(self.norm, 1280, name=f"features.{len(maps)}")(maps[-1])
        return [*(maps[index] for index in _OUTPUT_BLOCKS), top]


def with_torchvision_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames the tensors of timm's MobileNetV2. All other names stay as they are."""
    modules = {"conv_stem": "features.0.0", "bn1": "features.0.1", "conv_head": "features.18.0", "bn2": "features.18.1"}
    blocks = [f"blocks.{stage}.{index}" for stage, (_, _, count, _) in enumerate(_STAGES) for index in range(count)]
    first = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
    later = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1", "conv_pwl": "2", "bn3": "3"}
    for number, block in enumerate(blocks, 1):
        for theirs, ours in (first if number == 1 else later).items():
            modules[f"{block}.{theirs}"] = f"features.{number}.conv.{ours}"
    renamed = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        renamed[f"{modules[module]}.{leaf}" if module in modules else name] = tensor
    return renamed
