"""ResNet (He et al., 2016), with the stride on the 3x3 convolution as in torchvision."""

from functools import partial

import flax.linen as nn
from jax import Array

from jaxtrain.nn.layers import Conv
from jaxtrain.nn.norms import FrozenBatchNorm

_Conv = partial(Conv, use_bias=False, kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal"))


class _Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, (features, size, stride) in enumerate(layers, 1):
            y = _Conv(features, size, stride, name=f"conv{number}")(y if number == 1 else nn.relu(y))
            y = FrozenBatchNorm(name=f"bn{number}")(y)
        if self.stride > 1 or y.shape[-1] != x.shape[-1]:
            x = FrozenBatchNorm(name="downsample.1")(_Conv(y.shape[-1], 1, self.stride, name="downsample.0")(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Images (B, H, W, 3) -> the output of each stage, at strides 4, 8, 16, ..."""

    depths: tuple[int, ...]
    bottleneck: bool = False
    width: int = 64

    @nn.compact
    def __call__(self, images: Array) -> list[Array]:
        x = nn.relu(FrozenBatchNorm(name="bn1")(_Conv(self.width, 7, 2, name="conv1")(images)))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        outputs = []
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                x = _Block(self.width * 2**stage, stride, self.bottleneck, name=f"layer{stage + 1}.{index}")(x)
            outputs.append(x)
        return outputs
