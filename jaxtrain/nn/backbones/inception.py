"""Inception v3 (Szegedy et al., 2016) in the form that defines FID, under the tensor names of pytorch-fid."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.resize import bilinear

FID_CLASSES = 1008  # torchvision's network, whose weights differ, has 1000.
_INPUT_SIDE = 299
_1X7, _7X1 = (1, 7), (7, 1)
_avg_pool = partial(nn.avg_pool, window_shape=(3, 3), padding="SAME", count_include_pad=False)
_max_pool = partial(nn.max_pool, window_shape=(3, 3), padding="SAME")
_strided_max_pool = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))


class _ConvNormReLU(nn.Module):
    features: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    padded: bool = True  # A strided convolution is never padded.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        padding = "SAME" if self.padded and self.stride == 1 else "VALID"
        x = nn.Conv(self.features, size, self.stride, padding, use_bias=False, precision="highest", name="conv")(x)
        return nn.relu(nn.BatchNorm(use_running_average=True, epsilon=1e-3, name="bn")(x))


def _branch(name: str, x: Array, *layers: tuple) -> Array:
    """Applies one convolution for each of the `layers`, which are (features[, size[, stride]])."""
    for number, layer in enumerate(layers, 1):
        x = _ConvNormReLU(*layer, name=f"{name}_{number}" if len(layers) > 1 else name)(x)
    return x


def _block_a(prefix: str, x: Array, pool_features: int) -> list[Array]:
    return [
        _branch(f"{prefix}1x1", x, (64,)),
        _branch(f"{prefix}5x5", x, (48,), (64, 5)),
        _branch(f"{prefix}3x3dbl", x, (64,), (96, 3), (96, 3)),
        _branch(f"{prefix}_pool", _avg_pool(x), (pool_features,)),
    ]


def _block_b(prefix: str, x: Array) -> list[Array]:
    double_3x3 = _branch(f"{prefix}3x3dbl", x, (64,), (96, 3), (96, 3, 2))
    return [_branch(f"{prefix}3x3", x, (384, 3, 2)), double_3x3, _strided_max_pool(x)]


def _block_c(prefix: str, x: Array, width: int) -> list[Array]:
    return [
        _branch(f"{prefix}1x1", x, (192,)),
        _branch(f"{prefix}7x7", x, (width,), (width, _1X7), (192, _7X1)),
        _branch(f"{prefix}7x7dbl", x, (width,), (width, _7X1), (width, _1X7), (width, _7X1), (192, _1X7)),
        _branch(f"{prefix}_pool", _avg_pool(x), (192,)),
    ]


def _block_d(prefix: str, x: Array) -> list[Array]:
    factorised_7x7 = _branch(f"{prefix}7x7x3", x, (192,), (192, _1X7), (192, _7X1), (192, 3, 2))
    return [_branch(f"{prefix}3x3", x, (192,), (320, 3, 2)), factorised_7x7, _strided_max_pool(x)]


def _block_e(prefix: str, x: Array, pool: Callable[[Array], Array]) -> list[Array]:
    def fork(name: str, x: Array) -> list[Array]:
        return [_branch(f"{name}a", x, (384, (1, 3))), _branch(f"{name}b", x, (384, (3, 1)))]

    return [
        _branch(f"{prefix}1x1", x, (320,)),
        *fork(f"{prefix}3x3_2", _branch(f"{prefix}3x3_1", x, (384,))),
        *fork(f"{prefix}3x3dbl_3", _branch(f"{prefix}3x3dbl", x, (448,), (384, 3))),
        _branch(f"{prefix}_pool", pool(x), (192,)),
    ]


# Each block returns its branches, which are concatenated.
_BLOCKS: dict[str, Callable[[str, Array], list[Array]]] = {
    "Mixed_5b": partial(_block_a, pool_features=32),
    "Mixed_5c": partial(_block_a, pool_features=64),
    "Mixed_5d": partial(_block_a, pool_features=64),
    "Mixed_6a": _block_b,
    "Mixed_6b": partial(_block_c, width=128),
    "Mixed_6c": partial(_block_c, width=160),
    "Mixed_6d": partial(_block_c, width=160),
    "Mixed_6e": partial(_block_c, width=192),
    "Mixed_7a": _block_d,
    "Mixed_7b": partial(_block_e, pool=_avg_pool),
    "Mixed_7c": partial(_block_e, pool=_max_pool),
}


class FidInception(nn.Module):
    """The feature extractor of the Fréchet inception distance (FID), for inference only."""

    @nn.compact
    def __call__(self, images: Array) -> Array:
        """Returns the pooled features (B, 2048) of RGB images (B, H, W, 3) in [0, 1]."""
        x = 2 * bilinear(images, (_INPUT_SIDE, _INPUT_SIDE), aligned=False) - 1
        x = _ConvNormReLU(32, 3, stride=2, name="Conv2d_1a_3x3")(x)
        x = _ConvNormReLU(32, 3, padded=False, name="Conv2d_2a_3x3")(x)
        x = _ConvNormReLU(64, 3, name="Conv2d_2b_3x3")(x)
        x = _strided_max_pool(x)
        x = _ConvNormReLU(80, name="Conv2d_3b_1x1")(x)
        x = _ConvNormReLU(192, 3, padded=False, name="Conv2d_4a_3x3")(x)
        x = _strided_max_pool(x)
        for name, block in _BLOCKS.items():
            x = jnp.concatenate(block(f"{name}.branch", x), axis=-1)
        return x.mean((1, 2))
