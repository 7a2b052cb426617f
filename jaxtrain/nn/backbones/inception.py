"""Inception v3 (Szegedy et al., 2016) in the form that defines FID, under the tensor names of pytorch-fid."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.resize import bilinear

FID_CLASSES = 1008  # torchvision's network, whose weights differ, has 1000.
_SIDE = 299
_ACROSS, _DOWN = (1, 7), (7, 1)
_mean_pool = partial(nn.avg_pool, window_shape=(3, 3), padding="SAME", count_include_pad=False)
_max_pool = partial(nn.max_pool, window_shape=(3, 3), padding="SAME")
_halving_pool = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))


class _Unit(nn.Module):
    features: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    padded: bool = True  # Never with a stride.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        padding = "SAME" if self.padded and self.stride == 1 else "VALID"
        x = nn.Conv(self.features, size, self.stride, padding, use_bias=False, precision="highest", name="conv")(x)
        return nn.relu(nn.BatchNorm(True, epsilon=1e-3, name="bn")(x))


def _chain(name: str, x: Array, *units: tuple) -> Array:
    for number, unit in enumerate(units, 1):
        x = _Unit(*unit, name=f"{name}_{number}" if len(units) > 1 else name)(x)
    return x


def _block_a(block: str, x: Array, pooled: int) -> list[Array]:
    return [
        _chain(f"{block}1x1", x, (64,)),
        _chain(f"{block}5x5", x, (48,), (64, 5)),
        _chain(f"{block}3x3dbl", x, (64,), (96, 3), (96, 3)),
        _chain(f"{block}_pool", _mean_pool(x), (pooled,)),
    ]


def _block_b(block: str, x: Array) -> list[Array]:
    double = _chain(f"{block}3x3dbl", x, (64,), (96, 3), (96, 3, 2))
    return [_chain(f"{block}3x3", x, (384, 3, 2)), double, _halving_pool(x)]


def _block_c(block: str, x: Array, width: int) -> list[Array]:
    return [
        _chain(f"{block}1x1", x, (192,)),
        _chain(f"{block}7x7", x, (width,), (width, _ACROSS), (192, _DOWN)),
        _chain(f"{block}7x7dbl", x, (width,), (width, _DOWN), (width, _ACROSS), (width, _DOWN), (192, _ACROSS)),
        _chain(f"{block}_pool", _mean_pool(x), (192,)),
    ]


def _block_d(block: str, x: Array) -> list[Array]:
    long = _chain(f"{block}7x7x3", x, (192,), (192, _ACROSS), (192, _DOWN), (192, 3, 2))
    return [_chain(f"{block}3x3", x, (192,), (320, 3, 2)), long, _halving_pool(x)]


def _block_e(block: str, x: Array, pool: Callable[[Array], Array]) -> list[Array]:
    def forked(name: str, x: Array) -> list[Array]:
        return [_chain(f"{name}a", x, (384, (1, 3))), _chain(f"{name}b", x, (384, (3, 1)))]

    return [
        _chain(f"{block}1x1", x, (320,)),
        *forked(f"{block}3x3_2", _chain(f"{block}3x3_1", x, (384,))),
        *forked(f"{block}3x3dbl_3", _chain(f"{block}3x3dbl", x, (448,), (384, 3))),
        _chain(f"{block}_pool", pool(x), (192,)),
    ]


_BLOCKS: dict[str, Callable[[str, Array], list[Array]]] = {
    **{name: partial(_block_a, pooled=pooled) for name, pooled in (("5b", 32), ("5c", 64), ("5d", 64))},
    "6a": _block_b,
    **{name: partial(_block_c, width=width) for name, width in (("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192))},
    "7a": _block_d,
    "7b": partial(_block_e, pool=_mean_pool),
    "7c": partial(_block_e, pool=_max_pool),
}


class FidInception(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        """RGB in [0, 1] (B, H, W, 3) -> pooled features (B, 2048)."""
        x = _Unit(32, 3, 2, name="Conv2d_1a_3x3")(2 * bilinear(images, (_SIDE, _SIDE), aligned=False) - 1)
        x = _halving_pool(_Unit(64, 3, name="Conv2d_2b_3x3")(_Unit(32, 3, padded=False, name="Conv2d_2a_3x3")(x)))
        x = _halving_pool(_Unit(192, 3, padded=False, name="Conv2d_4a_3x3")(_Unit(80, name="Conv2d_3b_1x1")(x)))
        for name, branches in _BLOCKS.items():
            x = jnp.concatenate(branches(f"Mixed_{name}.branch", x), axis=-1)
        return x.mean((1, 2))
