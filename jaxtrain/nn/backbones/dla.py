"""Deep Layer Aggregation (Yu et al., 2018), with the extra input stems that CenterTrack adds."""

from collections.abc import Mapping, Sequence
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import BatchNorm, Norm
from jaxtrain.nn.resize import max_pool_2x2

_Conv = partial(Conv, use_bias=False, kernel_init=TORCH_DEFAULT)


class Dla(nn.Module):
    """A backbone that returns the output of each aggregation tree, at strides 4, 8, 16, ... The default is DLA-34."""

    widths: Sequence[int] = (16, 32, 64, 128, 256, 512)  # The number of channels at strides 1, 2, 4, ...
    depths: Sequence[int] = (1, 2, 2, 1)  # The depth of the tree at strides 4, 8, 16, ...
    norm: Norm = BatchNorm

    @property
    def multiple(self) -> int:
        return 2 ** (len(self.widths) - 1)

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None, more_stems: Mapping[str, Array] = {}) -> list[Array]:
        """`more_stems` are further inputs (B, H, W, C) by the names of their stems, whose outputs are added."""
        inputs = {"base_layer": images, **more_stems}
        stems = [relu(self._conv_norm(name, x, self.widths[0], size=7)) for name, x in inputs.items()]
        x = sum(stems[1:], stems[0])
        x = relu(self._conv_norm("level0", x, self.widths[0], size=3))
        x = relu(self._conv_norm("level1", x, self.widths[1], size=3, stride=2))
        outputs = []
        for level, (width, depth) in enumerate(zip(self.widths[2:], self.depths, strict=True), 2):
            root_inputs = [max_pool_2x2(x)] if level > 2 else []
            x = self._tree(f"level{level}", x, width, depth, stride=2, root_inputs=root_inputs)
            outputs.append(x)
        return outputs

    def _conv_norm(self, name: str, x: Array, width: int, size: int = 1, stride: int = 1) -> Array:
        return self.norm(name=f"{name}.1")(_Conv(width, size, stride, name=f"{name}.0")(x))

    def _residual_block(self, name: str, x: Array, shortcut: Array, stride: int = 1) -> Array:
        width = shortcut.shape[-1]
        x = _Conv(width, 3, stride, name=f"{name}.conv1")(x)
        x = relu(self.norm(name=f"{name}.bn1")(x))
        x = _Conv(width, 3, name=f"{name}.conv2")(x)
        return relu(shortcut + self.norm(name=f"{name}.bn2")(x))

    def _tree(self, name: str, x: Array, width: int, depth: int, stride: int, root_inputs: list[Array]) -> Array:
        """Applies a tree of 2^depth residual blocks, whose last root also aggregates the `root_inputs`."""
        shortcut = max_pool_2x2(x) if stride > 1 else x
        # A deeper tree's projection has no effect, but the original's checkpoints hold its weights.
        if x.shape[-1] != width and (depth == 1 or self.is_initializing()):
            shortcut = self._conv_norm(f"{name}.project", shortcut, width)
        if depth > 1:
            left = self._tree(f"{name}.tree1", x, width, depth - 1, stride, root_inputs=[])
            return self._tree(f"{name}.tree2", left, width, depth - 1, stride=1, root_inputs=[*root_inputs, left])
        left = self._residual_block(f"{name}.tree1", x, shortcut, stride)
        right = self._residual_block(f"{name}.tree2", left, left)
        root = _Conv(width, name=f"{name}.root.conv")(jnp.concatenate([right, left, *root_inputs], axis=-1))
        return relu(self.norm(name=f"{name}.root.bn")(root))
