"""The parts of YOLOv7-style networks, under the original's tensor names. Maps are (B, H, W, C)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn import layers
from jaxtrain.nn.activations import silu
from jaxtrain.nn.norms import Norm
from jaxtrain.nn.resize import max_halved

Conv = partial(layers.Conv, kernel_init=layers.TORCH_DEFAULT)


def joined(*maps: Array) -> Array:
    return jnp.concatenate(maps, axis=-1)


def pyramid(x: Array) -> Array:
    """Beside its max pools of 5, 9 and 13."""
    maps = [x]
    for _ in range(3):
        maps.append(nn.max_pool(nn.max_pool(maps[-1], (5, 1), padding="SAME"), (1, 5), padding="SAME"))
    return joined(*maps)


class Blocks(NamedTuple):
    """Makes layers, each under the given name, inside the module that is running."""

    norm: Norm
    activation: Callable[[Array], Array]
    separable: bool = False  # Of the 3x3 convolutions.

    def conv(self, name: str, x: Array, features: int, size: int = 1, stride: int = 1) -> Array:
        def unit(index: int, x: Array, *shape: int, depthwise: bool = False) -> Array:
            x = Conv(*shape, depthwise=depthwise, use_bias=False, name=f"{name}.convs.{index}")(x)  # type: ignore[arg-type,misc]
            return self.activation(self.norm(name=f"{name}.convs.{index + 1}")(x))

        if self.separable and size > 1:
            return unit(3, unit(0, x, x.shape[-1], size, stride, depthwise=True), features)
        return unit(0, x, features, size, stride)

    def chain(self, name: str, x: Array, features: int, depth: int) -> Array:
        for index in range(depth):
            x = self.conv(f"{name}.{index}", x, features, 3)
        return x

    def down(self, name: str, x: Array, half: int) -> Array:
        """Half the size, with twice `half` channels."""
        strided = self.conv(f"{name}.cv2.1", self.conv(f"{name}.cv2.0", x, half), half, 3, 2)
        return joined(self.conv(f"{name}.cv1", max_halved(x), half), strided)

    def backbone_elan(self, name: str, x: Array, features: int, inner: int, depth: int) -> Array:
        maps = [self.conv(f"{name}.{branch}", x, inner) for branch in ("cv1", "cv2")]
        for branch in ("cv3", "cv4"):
            maps.append(self.chain(f"{name}.{branch}", maps[-1], inner, depth))
        return self._replace(activation=silu).conv(f"{name}.out", joined(*maps), features)  # At every size.

    def pyramid_elan(self, name: str, x: Array, features: int, stages: int, depth: int) -> Array:
        inner = x.shape[-1] // 4
        maps = [self.conv(f"{name}.{branch}", x, inner * stages // 2) for branch in ("cv1", "cv2")]
        for stage in (f"{name}.cv3.{index}" for index in range(stages)):
            maps.append(
                self.chain(stage, maps[-1], inner, depth) if depth > 1 else self.conv(stage, maps[-1], inner, 3)
            )
        return self.conv(f"{name}.out", joined(*maps), features)

    def spp_csp(self, name: str, x: Array, features: int) -> Array:
        inner = x.shape[-1] // 2
        y = self.conv(f"{name}.m.0", self.conv(f"{name}.cv2", x, inner), inner, 3)
        y = self.conv(f"{name}.m.1.cv2", pyramid(self.conv(f"{name}.m.1.cv1", y, inner)), inner)
        y = self.conv(f"{name}.m.2", y, inner, 3)
        return self.conv(f"{name}.cv3", joined(self.conv(f"{name}.cv1", x, inner), y), features)


def linear_sppf(name: str, x: Array, features: int) -> Array:
    """No norm and no activation, which the published weights depend on."""
    return Conv(features, name=f"{name}.cv2.convs.0")(pyramid(Conv(x.shape[-1] // 2, name=f"{name}.cv1.convs.0")(x)))
