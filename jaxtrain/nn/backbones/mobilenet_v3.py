"""MobileNetV3-Large (Howard et al., 2019) in the layout of Duo Li's port, with dilation for its last stride."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
from jax import Array

from jaxtrain.nn.layers import Conv, Linear
from jaxtrain.nn.norms import BatchNorm, Norm

_Conv = partial(Conv, use_bias=False, kernel_init=nn.initializers.variance_scaling(2, "fan_in", "normal"))


class _Spec(NamedTuple):
    size: int
    hidden: int
    width: int
    squeezed: int = 0  # The width inside squeeze-and-excitation, if the block has it.
    stride: int = 1
    dilation: int = 1


_BLOCKS = (
    _Spec(3, 16, 16),
    _Spec(3, 64, 24, stride=2),
    _Spec(3, 72, 24),
    _Spec(5, 72, 40, 24, stride=2),
    *[_Spec(5, 120, 40, 32)] * 2,
    _Spec(3, 240, 80, stride=2),
    _Spec(3, 200, 80),
    *[_Spec(3, 184, 80)] * 2,
    _Spec(3, 480, 112, 120),
    _Spec(3, 672, 112, 168),
    _Spec(5, 672, 160, 168),
    *[_Spec(5, 960, 160, 240, dilation=2)] * 2,
)
_FIRST_HARD_SWISH_BLOCK = 7
_OUTPUT_BLOCKS = (3, 6, 12)


class _Block(nn.Module):
    spec: _Spec
    hard_swish: bool
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        spec, activation = self.spec, nn.hard_swish if self.hard_swish else nn.relu
        expands = spec.hidden != x.shape[-1]
        depthwise, projection = (3, 7) if expands else (0, 4)
        y = activation(self.norm(name="conv.1")(_Conv(spec.hidden, name="conv.0")(x))) if expands else x
        y = _Conv(spec.hidden, spec.size, spec.stride, spec.dilation, depthwise=True, name=f"conv.{depthwise}")(y)
        y = self.norm(name=f"conv.{depthwise + 1}")(y)
        if spec.squeezed:
            summary = nn.relu(Linear(spec.squeezed, name="conv.5.fc.0")(y.mean((1, 2), keepdims=True)))
            y *= nn.hard_sigmoid(Linear(spec.hidden, name="conv.5.fc.2")(summary))
        y = self.norm(name=f"conv.{projection + 1}")(_Conv(spec.width, name=f"conv.{projection}")(activation(y)))
        return x + y if spec.stride == 1 and x.shape[-1] == spec.width else y


class MobileNetV3(nn.Module):
    """Gives maps of 24, 40, 112 and 960 channels at strides 4, 8, 16 and 16."""

    norm: Norm = BatchNorm

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        maps = [nn.hard_swish(self.norm(name="features.0.1")(_Conv(16, 3, 2, name="features.0.0")(images)))]
        for number, spec in enumerate(_BLOCKS, 1):
            maps.append(_Block(spec, number >= _FIRST_HARD_SWISH_BLOCK, self.norm, name=f"features.{number}")(maps[-1]))
        top = nn.hard_swish(self.norm(name="conv.1")(_Conv(960, name="conv.0")(maps[-1])))
        return [*(maps[index] for index in _OUTPUT_BLOCKS), top]
