"""The building blocks of YOLOv7-style networks, under the original's tensor names. Feature maps are (B, H, W, C)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn import layers
from jaxtrain.nn.activations import silu
from jaxtrain.nn.norms import Norm
from jaxtrain.nn.resize import max_pool_2x2

Conv = partial(layers.Conv, kernel_init=layers.TORCH_DEFAULT)


def concat_channels(*maps: Array) -> Array:
    return jnp.concatenate(maps, axis=-1)


def spatial_pyramid_pool(x: Array) -> Array:
    """Concatenates a map with its 5x5, 9x9 and 13x13 max pools, which are three 5x5 pools in a row."""
    maps = [x]
    for _ in range(3):
        x = nn.max_pool(x, (5, 1), padding="SAME")
        x = nn.max_pool(x, (1, 5), padding="SAME")
        maps.append(x)
    return concat_channels(*maps)


class Blocks(NamedTuple):
    """A factory of blocks. Each method creates its layers under `name` in the Flax module that is running."""

    norm: Norm
    activation: Callable[[Array], Array]
    separable: bool = False  # Whether 3x3 convolutions are depthwise separable.

    def conv(self, name: str, x: Array, features: int, size: int = 1, stride: int = 1) -> Array:
        """Applies a convolution, a norm and the activation."""
        if self.separable and size > 1:
            x = self._conv_norm_activation(name, 0, x, x.shape[-1], size, stride, depthwise=True)
            return self._conv_norm_activation(name, 3, x, features)
        return self._conv_norm_activation(name, 0, x, features, size, stride)

    def _conv_norm_activation(
        self, name: str, index: int, x: Array, features: int, size: int = 1, stride: int = 1, depthwise: bool = False
    ) -> Array:
        x = Conv(features, size, stride, depthwise=depthwise, use_bias=False, name=f"{name}.convs.{index}")(x)
        return self.activation(self.norm(name=f"{name}.convs.{index + 1}")(x))

    def conv_stack(self, name: str, x: Array, features: int, depth: int) -> Array:
        """Applies `depth` 3x3 convolutions in a row."""
        for index in range(depth):
            x = self.conv(f"{name}.{index}", x, features, size=3)
        return x

    def downsample(self, name: str, x: Array, branch_features: int) -> Array:
        """Halves the resolution by a max pool and by a strided convolution, and concatenates the two branches."""
        strided = self.conv(f"{name}.cv2.0", x, branch_features)
        strided = self.conv(f"{name}.cv2.1", strided, branch_features, size=3, stride=2)
        pooled = self.conv(f"{name}.cv1", max_pool_2x2(x), branch_features)
        return concat_channels(pooled, strided)

    def backbone_elan(self, name: str, x: Array, features: int, hidden: int, depth: int) -> Array:
        """Applies the backbone's ELAN block, whose four branches each have `hidden` channels."""
        branches = [self.conv(f"{name}.{branch}", x, hidden) for branch in ("cv1", "cv2")]
        for branch in ("cv3", "cv4"):
            branches.append(self.conv_stack(f"{name}.{branch}", branches[-1], hidden, depth))
        # The original's output convolution uses SiLU even in the sizes that otherwise use leaky ReLU.
        return self._replace(activation=silu).conv(f"{name}.out", concat_channels(*branches), features)

    def fpn_elan(self, name: str, x: Array, features: int, stages: int, depth: int) -> Array:
        """Applies the feature pyramid's ELAN block, which has `stages` stages of `depth` convolutions."""
        hidden = x.shape[-1] // 4
        branches = [self.conv(f"{name}.{branch}", x, hidden * stages // 2) for branch in ("cv1", "cv2")]
        for stage in range(stages):
            stage_name = f"{name}.cv3.{stage}"
            if depth > 1:
                branches.append(self.conv_stack(stage_name, branches[-1], hidden, depth))
            else:  # The original gives a single convolution no index in its tensor names.
                branches.append(self.conv(stage_name, branches[-1], hidden, size=3))
        return self.conv(f"{name}.out", concat_channels(*branches), features)

    def spp_csp(self, name: str, x: Array, features: int) -> Array:
        """Applies spatial pyramid pooling inside a cross-stage partial block."""
        hidden = x.shape[-1] // 2
        pooled = self.conv(f"{name}.cv2", x, hidden)
        pooled = self.conv(f"{name}.m.0", pooled, hidden, size=3)
        pooled = self.conv(f"{name}.m.1.cv1", pooled, hidden)
        pooled = self.conv(f"{name}.m.1.cv2", spatial_pyramid_pool(pooled), hidden)
        pooled = self.conv(f"{name}.m.2", pooled, hidden, size=3)
        shortcut = self.conv(f"{name}.cv1", x, hidden)
        return self.conv(f"{name}.cv3", concat_channels(shortcut, pooled), features)


def linear_sppf(name: str, x: Array, features: int) -> Array:
    """Applies an SPPF block with no norm and no activation, as the published weights require."""
    x = Conv(x.shape[-1] // 2, name=f"{name}.cv1.convs.0")(x)
    return Conv(features, name=f"{name}.cv2.convs.0")(spatial_pyramid_pool(x))
