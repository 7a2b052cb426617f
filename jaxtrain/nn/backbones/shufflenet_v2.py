"""ShuffleNetV2 1.0x (Ma et al., 2018) as in torchvision, without its last convolution."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import BatchNorm, Norm

_STAGES = ((116, 4), (232, 8), (464, 4))  # Width and depth.


class ShuffleNetV2(nn.Module):
    """Gives the output of each stage, at strides 8, 16 and 32."""

    norm: Norm = BatchNorm

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        x, outputs = nn.max_pool(relu(self._unit("conv1", 0, images, 24, 3, 2)), (3, 3), (2, 2), ((1, 1), (1, 1))), []
        for stage, (width, depth) in enumerate(_STAGES, 2):
            for index in range(depth):
                x = self._block(f"stage{stage}.{index}", x, width // 2, stride=1 if index else 2)
            outputs.append(x)
        return outputs

    def _block(self, name: str, x: Array, half: int, stride: int) -> Array:
        if stride == 1:
            kept, x = jnp.split(x, 2, axis=-1)
        else:
            kept = self._separable(f"{name}.branch1", 0, x, half, stride)
        x = self._separable(f"{name}.branch2", 3, relu(self._unit(f"{name}.branch2", 0, x, half)), half, stride)
        return jnp.stack([kept, x], axis=-1).reshape(*x.shape[:3], -1)

    def _separable(self, name: str, index: int, x: Array, features: int, stride: int) -> Array:
        x = self._unit(name, index, x, x.shape[-1], 3, stride, depthwise=True)
        return relu(self._unit(name, index + 2, x, features))

    def _unit(
        self, name: str, index: int, x: Array, features: int, size: int = 1, stride: int = 1, depthwise: bool = False
    ) -> Array:
        conv = Conv(features, size, stride, 1, depthwise, False, TORCH_DEFAULT, name=f"{name}.{index}")
        return self.norm(name=f"{name}.{index + 1}")(conv(x))
