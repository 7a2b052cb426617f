"""MobileNetV2 (Sandler et al., 2018)."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from jax import Array

from jaxtrain.nn.activations import relu6
from jaxtrain.nn.layers import Conv
from jaxtrain.nn.norms import BatchNorm, Norm


class _Stage(NamedTuple):
    expansion: int
    width: int
    blocks: int
    stride: int  # Only the stage's first block has this stride.


_STAGES = (
    _Stage(expansion=1, width=16, blocks=1, stride=1),
    _Stage(expansion=6, width=24, blocks=2, stride=2),
    _Stage(expansion=6, width=32, blocks=3, stride=2),
    _Stage(expansion=6, width=64, blocks=4, stride=2),
    _Stage(expansion=6, width=96, blocks=3, stride=1),
    _Stage(expansion=6, width=160, blocks=3, stride=2),
    _Stage(expansion=6, width=320, blocks=1, stride=1),
)
_LAST_STRIDED_BLOCK = 14
_OUTPUT_BLOCKS = (3, 6, 13)
_INIT = nn.initializers.variance_scaling(2, "fan_in", "normal")
# These tables map timm's module names to torchvision's. The first block has no expansion layer.
_STEM_AND_HEAD_NAMES = {
    "conv_stem": "features.0.0",
    "bn1": "features.0.1",
    "conv_head": "features.18.0",
    "bn2": "features.18.1",
}
_FIRST_BLOCK_NAMES = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
_LATER_BLOCK_NAMES = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1", "conv_pwl": "2", "bn3": "3"}


class _ConvNormReLU6(nn.Module):
    norm: Norm
    features: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    depthwise: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = Conv(
            self.features,
            self.size,
            self.stride,
            self.dilation,
            self.depthwise,
            use_bias=False,
            kernel_init=_INIT,
            name="0",
        )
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
        hidden_width = x.shape[-1] * self.expansion
        y = x
        if self.expansion > 1:
            y = _ConvNormReLU6(self.norm, hidden_width, name=next(names))(y)
        y = _ConvNormReLU6(self.norm, hidden_width, 3, self.stride, self.dilation, depthwise=True, name=next(names))(y)
        y = Conv(self.features, use_bias=False, name=next(names))(y)
        y = self.norm(name=next(names))(y)
        return x + y if self.stride == 1 and x.shape[-1] == self.features else y


class MobileNetV2(nn.Module):
    """A backbone that returns feature maps of 24, 32, 96 and 1280 channels at strides 4, 8, 16 and 32."""

    norm: Norm = BatchNorm
    dilated: bool = False  # Whether the last stride is replaced by dilation.

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        x = _ConvNormReLU6(self.norm, 32, size=3, stride=2, name="features.0")(images)
        blocks = [(stage, index) for stage in _STAGES for index in range(stage.blocks)]
        outputs = []
        for number, (stage, index) in enumerate(blocks, 1):
            stride = stage.stride if index == 0 and not (self.dilated and number == _LAST_STRIDED_BLOCK) else 1
            dilation = 2 if self.dilated and number > _LAST_STRIDED_BLOCK else 1
            name = f"features.{number}"
            x = _InvertedResidual(self.norm, stage.width, stage.expansion, stride, dilation, name=name)(x)
            if number in _OUTPUT_BLOCKS:
                outputs.append(x)
        return [*outputs, _ConvNormReLU6(self.norm, 1280, name="features.18")(x)]


def with_torchvision_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames the tensors of timm's MobileNetV2 to torchvision's names. Other names stay as they are."""
    modules = dict(_STEM_AND_HEAD_NAMES)
    timm_blocks = [f"blocks.{i}.{j}" for i, stage in enumerate(_STAGES) for j in range(stage.blocks)]
    for number, timm_block in enumerate(timm_blocks, 1):
        layer_names = _FIRST_BLOCK_NAMES if number == 1 else _LATER_BLOCK_NAMES
        for timm_layer, torchvision_layer in layer_names.items():
            modules[f"{timm_block}.{timm_layer}"] = f"features.{number}.conv.{torchvision_layer}"
    renamed = {}
    for name, tensor in tensors.items():
        module, _, parameter = name.rpartition(".")
        new_name = f"{modules[module]}.{parameter}" if module in modules else name
        renamed[new_name] = tensor
    return renamed
