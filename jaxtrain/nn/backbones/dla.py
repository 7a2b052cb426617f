"""Deep Layer Aggregation (Yu et al., 2018), with the further stems that CenterTrack gives it."""

from collections.abc import Mapping, Sequence
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import Norm
from jaxtrain.nn.resize import max_halved

_Conv = partial(Conv, use_bias=False, kernel_init=TORCH_DEFAULT)


class Dla(nn.Module):
    """Gives the output of each tree, at strides 4, 8, 16, ..."""

    widths: Sequence[int]  # At strides 1, 2, 4, ...
    depths: Sequence[int]  # Of the trees.
    norm: Norm

    @nn.compact
    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        """Maps (B, H, W, C) by the names of their stems, whose outputs are added. An image's is `base_layer`."""
        first, *others = (relu(self._unit(stem, x, self.widths[0], 7)) for stem, x in inputs.items())
        x, maps = sum(others, first), []
        for level in (0, 1):
            x = relu(self._unit(f"level{level}", x, self.widths[level], 3, level + 1))
        for level, (width, depth) in enumerate(zip(self.widths[2:], self.depths, strict=True), 2):
            x = self._tree(f"level{level}", x, width, depth, 2, [max_halved(x)] if level > 2 else [])
            maps.append(x)
        return maps

    def _unit(self, name: str, x: Array, width: int, size: int = 1, stride: int = 1) -> Array:
        return self.norm(name=f"{name}.1")(_Conv(width, size, stride, name=f"{name}.0")(x))

    def _block(self, name: str, x: Array, shortcut: Array, stride: int = 1) -> Array:
        x = relu(self.norm(name=f"{name}.bn1")(_Conv(shortcut.shape[-1], 3, stride, name=f"{name}.conv1")(x)))
        return relu(shortcut + self.norm(name=f"{name}.bn2")(_Conv(x.shape[-1], 3, name=f"{name}.conv2")(x)))

    def _tree(self, name: str, x: Array, width: int, depth: int, stride: int, extras: list[Array]) -> Array:
        shortcut = max_halved(x) if stride > 1 else x
        # A deeper tree's projection has no effect, but the original's checkpoints have its weights.
        if x.shape[-1] != width and (depth == 1 or self.is_initializing()):
            shortcut = self._unit(f"{name}.project", shortcut, width)
        if depth > 1:
            x = self._tree(f"{name}.tree1", x, width, depth - 1, stride, [])
            return self._tree(f"{name}.tree2", x, width, depth - 1, 1, [*extras, x])
        x = self._block(f"{name}.tree1", x, shortcut, stride)
        joined = jnp.concatenate([self._block(f"{name}.tree2", x, x), x, *extras], axis=-1)
        return relu(self.norm(name=f"{name}.root.bn")(_Conv(width, name=f"{name}.root.conv")(joined)))
