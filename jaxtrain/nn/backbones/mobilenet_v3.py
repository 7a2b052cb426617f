"""MobileNetV3-Large (Howard et al., 2019) as in Duo Li's PyTorch port, with its last stride replaced by dilation."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
from jax import Array

from jaxtrain.nn.layers import Conv, Linear
from jaxtrain.nn.norms import BatchNorm, Norm

_Conv = partial(Conv, use_bias=False, kernel_init=nn.initializers.variance_scaling(2, "fan_in", "normal"))


class _Spec(NamedTuple):
    """The hyperparameters of an inverted residual block."""

    size: int
    hidden_width: int
    width: int
    squeeze_width: int = 0  # The width inside squeeze-and-excitation, or 0 if the block has none.
    stride: int = 1
    dilation: int = 1


_BLOCKS = (
    _Spec(3, 16, 16),
    _Spec(3, 64, 24, stride=2),
    _Spec(3, 72, 24),
    _Spec(5, 72, 40, 24, stride=2),
    _Spec(5, 120, 40, 32),
    _Spec(5, 120, 40, 32),
    _Spec(3, 240, 80, stride=2),
    _Spec(3, 200, 80),
    _Spec(3, 184, 80),
    _Spec(3, 184, 80),
    _Spec(3, 480, 112, 120),
    _Spec(3, 672, 112, 168),
    _Spec(5, 672, 160, 168, stride=2),
    _Spec(5, 960, 160, 240),
    _Spec(5, 960, 160, 240),
)
_FIRST_HARD_SWISH_BLOCK = 7
_LAST_STRIDED_BLOCK = 13
_OUTPUT_BLOCKS = (3, 6, 12)


class _Block(nn.Module):
    spec: _Spec
    hard_swish: bool
    norm: Norm

    @nn.compact
    def __call__(self, x: Array) -> Array:
        spec = self.spec
        activation = nn.hard_swish if self.hard_swish else nn.relu
        expands = spec.hidden_width != x.shape[-1]
        # The port names layers by their index in an `nn.Sequential`, which depends on whether the block expands.
        depthwise_index, projection_index = (3, 7) if expands else (0, 4)
        y = x
        if expands:
            y = _Conv(spec.hidden_width, name="conv.0")(y)
            y = activation(self.norm(name="conv.1")(y))
        depthwise_conv = _Conv(
            spec.hidden_width, spec.size, spec.stride, spec.dilation, depthwise=True, name=f"conv.{depthwise_index}"
        )
        y = self.norm(name=f"conv.{depthwise_index + 1}")(depthwise_conv(y))
        if spec.squeeze_width:
            squeezed = nn.relu(Linear(spec.squeeze_width, name="conv.5.fc.0")(y.mean((1, 2), keepdims=True)))
            y *= nn.hard_sigmoid(Linear(spec.hidden_width, name="conv.5.fc.2")(squeezed))
        y = _Conv(spec.width, name=f"conv.{projection_index}")(activation(y))
        y = self.norm(name=f"conv.{projection_index + 1}")(y)
        return x + y if spec.stride == 1 and x.shape[-1] == spec.width else y


class MobileNetV3(nn.Module):
    """A backbone that returns feature maps of 24, 40, 112 and 960 channels at strides 4, 8, 16 and 32."""

    norm: Norm = BatchNorm
    dilated: bool = False  # Whether the last stride is replaced by dilation.

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        x = _Conv(16, size=3, stride=2, name="features.0.0")(images)
        x = nn.hard_swish(self.norm(name="features.0.1")(x))
        outputs = []
        for number, spec in enumerate(_BLOCKS, 1):
            if self.dilated and number >= _LAST_STRIDED_BLOCK:
                spec = spec._replace(stride=1, dilation=1 if number == _LAST_STRIDED_BLOCK else 2)
            x = _Block(spec, number >= _FIRST_HARD_SWISH_BLOCK, self.norm, name=f"features.{number}")(x)
            if number in _OUTPUT_BLOCKS:
                outputs.append(x)
        x = _Conv(960, name="conv.0")(x)
        return [*outputs, nn.hard_swish(self.norm(name="conv.1")(x))]
