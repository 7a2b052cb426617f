"""LiteFlowNet (Hui et al., 2018), under the tensor names of its PyTorch port. Level l has 1 / 2^(l - 1) of the size."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.config.validation import require_bounds
from jaxtrain.nn.activations import leaky_relu
from jaxtrain.nn.conv import matmul
from jaxtrain.nn.cost_volume import cost_volume
from jaxtrain.nn.layers import TORCH_DEFAULT, ChannelUpsampling, Conv, fan_in_bias
from jaxtrain.nn.resize import bilinear, padded_to_multiple
from jaxtrain.nn.warp import neighbourhoods, shifts, warp

_UNIT = 20  # The network holds flow in so many pixels of the full size.
_SLOPE = 0.1
_STAGES = {"One": (32,), "Two": (32, 32, 32), "Thr": (64, 64), "Fou": (96, 96), "Fiv": (128,), "Six": (192,)}
_KERNELS = {2: 7, 3: 5, 4: 5, 5: 3, 6: 3}  # By level: of the layers that give flow or distances.
_Conv = partial(Conv, kernel_init=nn.initializers.he_uniform())


class Level(NamedTuple):
    images: Array
    features: Array


Pyramid = dict[int, Level]


class Shape(NamedTuple):
    """The defaults are the original's. The rest make a network that learns from scratch on a CPU."""

    width: float = 1.0  # The share of the channels.
    coarsest: int = 6
    finest: int = 2
    normalised: bool = False  # Correlate features that are centred and of one length.
    sparse: bool = True  # Levels 2 and 3 compare every second position.
    start_neutral: bool = True  # The first flow is zero.

    def channels(self, original: int) -> int:
        return max(1, round(original * self.width))

    @property
    def multiple(self) -> int:
        """What the sides of a frame are padded to."""
        return 2 ** max(self.coarsest - 1, 3 if self.sparse else 0)


def check_shape(config: ConfigDict, key: str) -> None:
    """Of the settings under that key."""
    coarsest = config[key].coarsest
    require_bounds(config, {f"{key}.width": (0.01, 8), f"{key}.coarsest": (2, 6), f"{key}.finest": (2, coarsest)})


def _rectified_convs(x: Array, name: str, shape: Shape, widths: Sequence[int], size: int = 3, stride: int = 1) -> Array:
    for index, width in enumerate(widths):
        x = _Conv(shape.channels(width), size, 1 if index else stride, name=f"{name}.{2 * index}")(x)
        x = leaky_relu(x, _SLOPE)
    return x


def _normalised(features: Array) -> Array:
    centred = features - features.mean((1, 2), jnp.float32, keepdims=True)
    return (centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-4)).astype(features.dtype)


class _Features(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self, images: Array) -> Pyramid:
        pyramid, x = {}, images
        for level, (name, widths) in enumerate(list(_STAGES.items())[: self.shape.coarsest], 1):
            x = _rectified_convs(x, f"module{name}", self.shape, widths, *((7, 1) if level == 1 else (3, 2)))
            images = bilinear(images, x.shape[1:3], aligned=False)
            pyramid[level] = Level(images, x)
        return {level: own for level, own in pyramid.items() if level >= self.shape.finest}


class _Stage(nn.Module):
    """Improves the float32 flow of one level."""

    shape: Shape
    level: int

    def _warped(self, x: Array, flow: Array) -> Array:
        return warp(x, flow * _UNIT / 2 ** (self.level - 1))[0]

    def _lifted(self, first: Level, second: Level) -> Sequence[Array]:
        if self.level > 2:
            return first.features, second.features
        lift = _Conv(self.shape.channels(64), name="moduleFeat.0")
        return [leaky_relu(lift(own.features), _SLOPE) for own in (first, second)]

    def _correction(self, x: Array) -> Array:
        x = _rectified_convs(x, "moduleMain", self.shape, (128, 64, 32))
        start = nn.initializers.zeros if self.shape.start_neutral else TORCH_DEFAULT
        last = Conv(2, _KERNELS[self.level], kernel_init=start, bias_init=nn.initializers.zeros, name="moduleMain.6")
        return last(x).astype(jnp.float32)


class _Matching(_Stage):
    @nn.compact
    def __call__(self, first: Level, second: Level, coarser: Array | None) -> Array:
        ours, theirs = self._lifted(first, second)
        if self.shape.normalised:
            ours, theirs = _normalised(ours), _normalised(theirs)
        flow = None if coarser is None else ChannelUpsampling(name="moduleUpflow")(coarser)
        sparse = self.shape.sparse and self.level <= 3
        costs = cost_volume(ours, theirs if flow is None else self._warped(theirs, flow), 2 if sparse else 1)
        costs = leaky_relu(costs, _SLOPE)
        correction = self._correction(ChannelUpsampling(name="moduleUpcorr")(costs) if sparse else costs)
        return correction if flow is None else flow + correction


class _SubPixel(_Stage):
    @nn.compact
    def __call__(self, first: Level, second: Level, flow: Array) -> Array:
        ours, theirs = self._lifted(first, second)
        return flow + self._correction(jnp.concatenate([ours, self._warped(theirs, flow), flow.astype(ours.dtype)], -1))


class _Regularisation(_Stage):
    """Replaces each flow by a mean of its neighbours, weighted by learned distances."""

    @nn.compact
    def __call__(self, first: Level, second: Level, flow: Array) -> Array:
        size, features = _KERNELS[self.level], first.features
        error = jnp.linalg.norm(lax.stop_gradient(first.images - self._warped(second.images, flow)), axis=-1)
        if self.level <= 4:
            features = _rectified_convs(features, "moduleFeat", self.shape, [128], size=1)
        x = [error[..., None], flow - flow.mean((1, 2), keepdims=True), features]
        hidden = jnp.concatenate(x, -1, dtype=features.dtype)
        hidden = _rectified_convs(hidden, "moduleMain", self.shape, (128, 128, 64, 64, 32, 32))
        if self.level >= 5:
            distances = Conv(size**2, size, name="moduleDist.0")(hidden)
        else:
            distances = _LineConv(size, 2, name="moduleDist.1")(_LineConv(size, 1, name="moduleDist.0")(hidden))
        closeness = -(distances.astype(jnp.float32) ** 2)
        shares = jnp.exp(closeness - closeness.max(-1, keepdims=True))
        weighted = partial(Conv, 1, kernel_init=nn.initializers.ones, bias_init=nn.initializers.zeros)
        sums = [
            weighted(name=f"moduleScale{name}")(shares * neighbourhoods(flow[..., axis], size))
            for axis, name in enumerate("XY")
        ]
        return jnp.concatenate(sums, -1) / shares.sum(-1, keepdims=True)


class _LineConv(nn.Module):
    """A convolution along one axis, to size * size channels."""

    size: int
    axis: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        extent = (self.size, 1) if self.axis == 1 else (1, self.size)
        kernel = self.param("kernel", TORCH_DEFAULT, (*extent, x.shape[-1], self.size**2))
        products = map(matmul, shifts(x, self.size, self.axis), lax.collapse(kernel, 0, 2).astype(x.dtype))
        return sum(products, fan_in_bias(self, kernel).astype(x.dtype))


class LiteFlowNet(nn.Module):
    """Flow says where each pixel of the first image is in the second: x, y in pixels of the full size, float32."""

    shape: Shape = Shape()
    dtype: DTypeLike = jnp.float32

    def __call__(self, first: Array, second: Array) -> Array:
        """Two of (B, H, W, 3) in [0, 1], of any size -> (B, H, W, 2)."""
        return self.between([first, second], [(0, 1)])[0]

    def between(self, frames: Sequence[Array], pairs: Sequence[tuple[int, int]]) -> list[Array]:
        """The flow for each pair of indices. Each frame's features are computed only once."""
        height, width = frames[0].shape[1:3]
        finest = self.by_level(frames, pairs)[0]
        whole = bilinear(
            finest, tuple(side * 2 ** (self.shape.finest - 1) for side in finest.shape[1:3]), aligned=False
        )
        return jnp.split(whole[:, :height, :width], len(pairs))

    @nn.compact
    def by_level(self, frames: Sequence[Array], pairs: Sequence[tuple[int, int]]) -> list[Array]:
        """From the finest: (pairs * B, h, w, 2), of the frames padded until every level divides them."""
        images = padded_to_multiple(jnp.concatenate(frames).astype(self.dtype), self.shape.multiple)
        pyramid, flows = _Features(self.shape, name="moduleFeatures")(images), list[Array]()

        def side(level: Level, which: int) -> Level:
            parts = (jnp.split(x, len(frames)) for x in level)
            return Level(*(jnp.concatenate([part[pair[which]] for pair in pairs]) for part in parts))

        for level in sorted(pyramid, reverse=True):
            both, index = (side(pyramid[level], 0), side(pyramid[level], 1)), level - 2
            flow = _Matching(self.shape, level, name=f"moduleMatching.{index}")(*both, flows[0] if flows else None)
            flow = _SubPixel(self.shape, level, name=f"moduleSubpixel.{index}")(*both, flow)
            flows.insert(0, _Regularisation(self.shape, level, name=f"moduleRegularization.{index}")(*both, flow))
        return [_UNIT * flow for flow in flows]
