"""ShuffleNetV2 1.0x (Ma et al., 2018) as in torchvision, without its last convolution."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import BatchNorm, Norm
from jaxtrain.nn.resize import max_pool_3x3

_Conv = partial(Conv, use_bias=False, kernel_init=TORCH_DEFAULT)
_STAGES = ((116, 4), (232, 8), (464, 4))  # Each stage has a width and a number of blocks.


class ShuffleNetV2(nn.Module):
    """A backbone that returns the output of each stage, at strides 8, 16 and 32."""

    norm: Norm = BatchNorm
    stages: int = len(_STAGES)

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        x = relu(self._conv_norm("conv1", 0, images, 24, size=3, stride=2))
        x = max_pool_3x3(x)
        outputs = []
        for stage, (width, depth) in enumerate(_STAGES[: self.stages], 2):
            for index in range(depth):
                x = self._block(f"stage{stage}.{index}", x, width // 2, stride=2 if index == 0 else 1)
            outputs.append(x)
        return outputs

    def _block(self, name: str, x: Array, branch_width: int, stride: int) -> Array:
        if stride == 1:
            shortcut, x = jnp.split(x, 2, axis=-1)
        else:
            shortcut = self._separable_conv(f"{name}.branch1", 0, x, branch_width, stride)
        x = relu(self._conv_norm(f"{name}.branch2", 0, x, branch_width))
        x = self._separable_conv(f"{name}.branch2", 3, x, branch_width, stride)
        # Interleaving the two branches is the concatenation and the channel shuffle in one.
        return jnp.stack([shortcut, x], axis=-1).reshape(*x.shape[:3], -1)

    def _separable_conv(self, name: str, index: int, x: Array, features: int, stride: int) -> Array:
        x = self._conv_norm(name, index, x, x.shape[-1], size=3, stride=stride, depthwise=True)
        return relu(self._conv_norm(name, index + 2, x, features))

    def _conv_norm(
        self, name: str, index: int, x: Array, features: int, size: int = 1, stride: int = 1, depthwise: bool = False
    ) -> Array:
        """Applies a convolution and a norm, which are layers `index` and `index + 1` of the `nn.Sequential` `name`."""
        conv = _Conv(features, size, stride, depthwise=depthwise, name=f"{name}.{index}")
        return self.norm(name=f"{name}.{index + 1}")(conv(x))
