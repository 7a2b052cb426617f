"""Feature maps at the strides that a recipe needs, from any backbone."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.errors import UsageError
from jaxtrain.nn.resize import bilinear, max_pool_2x2, pad_to_multiple

_STRIDES = tuple(2**power for power in range(8))


def _size_at(images: Array, stride: int) -> tuple[int, ...]:
    return tuple(math.ceil(side / stride) for side in images.shape[1:3])


def feature_maps(backbone: nn.Module, images: Array, keys: Array | None = None) -> list[Array]:
    """Returns the backbone's own maps, for images of any size. Padding that the backbone needs is cut off again."""
    multiple = getattr(backbone, "multiple", 1)
    if not any(side % multiple for side in images.shape[1:3]):
        return backbone(images, keys)
    padded = pad_to_multiple(images, multiple)
    maps = backbone(padded, keys)
    sizes = (_size_at(images, padded.shape[1] // x.shape[1]) for x in maps)
    return [x[:, :height, :width] for x, (height, width) in zip(maps, sizes, strict=True)]


def _resampled(x: Array, size: tuple[int, ...]) -> Array:
    while x.shape[1] > size[0] or x.shape[2] > size[1]:
        x = max_pool_2x2(pad_to_multiple(x, 2))
    return bilinear(x, size, aligned=False)


def pyramid(backbone: nn.Module, images: Array, strides: Sequence[int], keys: Array | None = None) -> list[Array]:
    """Returns one map (B, ceil(H / stride), ceil(W / stride), C) for each stride. The last comes from the deepest map.

    A stride that the backbone lacks is pooled from its last map, or interpolated from the next coarser one.
    """
    maps = feature_maps(backbone, images, keys)
    possible_sizes = [_size_at(images, stride) for stride in _STRIDES]
    sizes = [jnp.shape(x)[1:-1] for x in maps]
    finest_last = _size_at(images, strides[-1] // 2)
    if any(size not in possible_sizes for size in sizes) or sizes[-1] > finest_last:
        raise UsageError(
            "A backbone must return a list of maps (B, h, w, C) at strides that are powers of two, with sides rounded "
            f"up. For images of {images.shape[1:3]}, the last must be at most {finest_last}, and it gave {sizes}."
        )
    *finer_sizes, last_size = (_size_at(images, stride) for stride in strides)
    finer = [_resampled(next((x for x in maps if x.shape[1:3] <= size), maps[-1]), size) for size in finer_sizes]
    return [*finer, _resampled(maps[-1], last_size)]
