"""LiteFlowNet (Hui et al., 2018), under the tensor names of its PyTorch port.

It estimates optical flow from coarse to fine. Level l of its pyramid has 1 / 2^(l - 1) of the images' size.
"""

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
from jaxtrain.nn.layers import TORCH_DEFAULT, ChannelUpsampling, Conv, exact_products, fan_in_bias
from jaxtrain.nn.resize import bilinear, pad_to_multiple
from jaxtrain.nn.warp import neighbourhoods, shifted_copies, warp

_FLOW_UNIT = 20  # Inside the network, flow is measured in units of this many pixels of the full-size image.
_LEAKY_SLOPE = 0.1
# The feature extractor has one stage for each level, with this name and with convolutions of these widths.
_FEATURE_STAGES = (
    ("moduleOne", (32,)),
    ("moduleTwo", (32, 32, 32)),
    ("moduleThr", (64, 64)),
    ("moduleFou", (96, 96)),
    ("moduleFiv", (128,)),
    ("moduleSix", (192,)),
)
_OUTPUT_KERNEL_SIZES = {2: 7, 3: 5, 4: 5, 5: 3, 6: 3}  # Each level predicts flow and distances with this kernel size.
_Conv = partial(Conv, kernel_init=nn.initializers.he_uniform())


class Level(NamedTuple):
    """One level of the feature pyramid."""

    images: Array  # (B, h, w, 3)
    features: Array  # (B, h, w, C)


class FlowNetSettings(NamedTuple):
    """The architecture. The defaults are the original's; the options make one that learns from scratch on a CPU."""

    width: float = 1.0  # The multiplier on the number of channels.
    coarsest: int = 6  # The level at which the estimate starts.
    finest: int = 2  # The last level, whose flow is upsampled to the full size.
    normalised: bool = False  # Whether features are centred and scaled to a common norm before they are correlated.
    sparse: bool = True  # Whether levels 2 and 3 compute the cost volume at a stride of 2.
    start_neutral: bool = True  # Whether the layers that predict flow are initialised to zero.

    def channels(self, original: int) -> int:
        return max(1, round(original * self.width))

    @property
    def multiple(self) -> int:
        """The number that the sides of a frame are padded to a multiple of."""
        return 2 ** max(self.coarsest - 1, 3 if self.sparse else 0)


def check_flow_net_settings(config: ConfigDict, key: str) -> None:
    """Raises `UsageError` if the architecture in the config's section `key` is out of bounds."""
    coarsest = config[key].coarsest
    require_bounds(config, {f"{key}.width": (0.01, 8), f"{key}.coarsest": (2, 6), f"{key}.finest": (2, coarsest)})


def _conv_stack(
    x: Array, name: str, shape: FlowNetSettings, widths: Sequence[int], size: int = 3, stride: int = 1
) -> Array:
    """Applies convolutions with leaky ReLUs, of which only the first has the stride."""
    for index, width in enumerate(widths):
        x = _Conv(shape.channels(width), size, stride if index == 0 else 1, name=f"{name}.{2 * index}")(x)
        x = leaky_relu(x, _LEAKY_SLOPE)
    return x


def _normalise_features(features: Array) -> Array:
    centred = features - features.mean((1, 2), jnp.float32, keepdims=True)
    return (centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-4)).astype(features.dtype)


class _FeaturePyramid(nn.Module):
    shape: FlowNetSettings

    @nn.compact
    def __call__(self, images: Array) -> dict[int, Level]:
        """Returns the levels from `shape.finest` to `shape.coarsest`, by their numbers."""
        pyramid = {}
        features = images
        for level, (name, widths) in enumerate(_FEATURE_STAGES[: self.shape.coarsest], 1):
            size, stride = (7, 1) if level == 1 else (3, 2)
            features = _conv_stack(features, name, self.shape, widths, size, stride)
            images = bilinear(images, features.shape[1:3], aligned=False)
            if level >= self.shape.finest:
                pyramid[level] = Level(images, features)
        return pyramid


class _Stage(nn.Module):
    """The base of the three stages that refine the flow (B, h, w, 2) at one level. Flow is always float32."""

    shape: FlowNetSettings
    level: int

    def _warp(self, x: Array, flow: Array) -> Array:
        warped, _ = warp(x, flow * _FLOW_UNIT / 2 ** (self.level - 1))
        return warped

    def _project_features(self, first: Level, second: Level) -> tuple[Array, Array]:
        """Returns both frames' features, which level 2 first widens with a shared 1x1 convolution."""
        if self.level > 2:
            return first.features, second.features
        conv = _Conv(self.shape.channels(64), name="moduleFeat.0")
        return leaky_relu(conv(first.features), _LEAKY_SLOPE), leaky_relu(conv(second.features), _LEAKY_SLOPE)

    def _predict_residual(self, x: Array) -> Array:
        x = _conv_stack(x, "moduleMain", self.shape, (128, 64, 32))
        output_conv = Conv(
            2,
            _OUTPUT_KERNEL_SIZES[self.level],
            kernel_init=nn.initializers.zeros if self.shape.start_neutral else TORCH_DEFAULT,
            bias_init=nn.initializers.zeros,
            name="moduleMain.6",
        )
        return output_conv(x).astype(jnp.float32)


class _Matching(_Stage):
    """Descriptor matching, which corrects the upsampled flow of the coarser level from a cost volume."""

    @nn.compact
    def __call__(self, first: Level, second: Level, coarser_flow: Array | None) -> Array:
        first_features, second_features = self._project_features(first, second)
        if self.shape.normalised:
            first_features = _normalise_features(first_features)
            second_features = _normalise_features(second_features)
        flow = None
        if coarser_flow is not None:
            flow = ChannelUpsampling(name="moduleUpflow")(coarser_flow)
            second_features = self._warp(second_features, flow)
        is_sparse = self.shape.sparse and self.level <= 3
        costs = leaky_relu(cost_volume(first_features, second_features, 2 if is_sparse else 1), _LEAKY_SLOPE)
        if is_sparse:
            costs = ChannelUpsampling(name="moduleUpcorr")(costs)
        residual = self._predict_residual(costs)
        return residual if flow is None else flow + residual


class _SubPixel(_Stage):
    """Sub-pixel refinement, which corrects the flow from the first frame's features and the second's warped ones."""

    @nn.compact
    def __call__(self, first: Level, second: Level, flow: Array) -> Array:
        first_features, second_features = self._project_features(first, second)
        inputs = [first_features, self._warp(second_features, flow), flow.astype(first_features.dtype)]
        return flow + self._predict_residual(jnp.concatenate(inputs, -1))


class _Regularisation(_Stage):
    """Flow regularisation, which replaces each vector by a mean of its neighbours, weighted by learned distances."""

    @nn.compact
    def __call__(self, first: Level, second: Level, flow: Array) -> Array:
        size = _OUTPUT_KERNEL_SIZES[self.level]
        difference = lax.stop_gradient(first.images - self._warp(second.images, flow))
        photometric_error = jnp.linalg.norm(difference, axis=-1)
        features = first.features
        if self.level <= 4:
            features = _conv_stack(features, "moduleFeat", self.shape, [128], size=1)
        inputs = [photometric_error[..., None], flow - flow.mean((1, 2), keepdims=True), features]
        hidden = jnp.concatenate(inputs, -1, dtype=features.dtype)
        hidden = _conv_stack(hidden, "moduleMain", self.shape, (128, 128, 64, 64, 32, 32))

        if self.level >= 5:
            distances = Conv(size**2, size, name="moduleDist.0")(hidden)
        else:
            hidden = _AxisConv(size, axis=1, name="moduleDist.0")(hidden)
            distances = _AxisConv(size, axis=2, name="moduleDist.1")(hidden)
        logits = -(distances.astype(jnp.float32) ** 2)
        weights = jnp.exp(logits - logits.max(-1, keepdims=True))
        learned_sum = partial(Conv, 1, kernel_init=nn.initializers.ones, bias_init=nn.initializers.zeros)
        with exact_products():  # These products hold the flow itself, which rounding would shift.
            components = [
                learned_sum(name=name)(weights * neighbourhoods(flow[..., axis], size))
                for axis, name in enumerate(("moduleScaleX", "moduleScaleY"))
            ]
        return jnp.concatenate(components, -1) / weights.sum(-1, keepdims=True)


class _AxisConv(nn.Module):
    """A convolution along one spatial axis, from (B, H, W, C) to (B, H, W, size * size)."""

    size: int
    axis: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel_size = (self.size, 1) if self.axis == 1 else (1, self.size)
        kernel = self.param("kernel", TORCH_DEFAULT, (*kernel_size, x.shape[-1], self.size**2))
        tap_inputs = shifted_copies(x, self.size, self.axis)
        tap_kernels = lax.collapse(kernel, 0, 2).astype(x.dtype)
        return sum(map(matmul, tap_inputs, tap_kernels), fan_in_bias(self, kernel).astype(x.dtype))


def _select_frames(level: Level, frame_count: int, indices: Sequence[int]) -> Level:
    """Returns the listed frames (len(indices) * B, ...) of a level that holds all frames (frame_count * B, ...)."""

    def select(batch: Array) -> Array:
        frames = jnp.split(batch, frame_count)
        return jnp.concatenate([frames[index] for index in indices])

    return Level(select(level.images), select(level.features))


class LiteFlowNet(nn.Module):
    """The flow network. Flow is the displacement (x, y) from the first image to the second, in full-size pixels."""

    shape: FlowNetSettings = FlowNetSettings()
    dtype: DTypeLike = jnp.float32

    def __call__(self, first: Array, second: Array) -> Array:
        """Returns the float32 flow (B, H, W, 2) between two images (B, H, W, 3) in [0, 1], of any size."""
        return self.between([first, second], [(0, 1)])[0]

    def between(self, frames: Sequence[Array], pairs: Sequence[tuple[int, int]]) -> list[Array]:
        """Returns the flow (B, H, W, 2) for each pair of indices into `frames`, whose features are computed once."""
        height, width = frames[0].shape[1:3]
        finest_flow = self.by_level(frames, pairs)[0]
        padded_size = tuple(side * 2 ** (self.shape.finest - 1) for side in finest_flow.shape[1:3])
        flow = bilinear(finest_flow, padded_size, aligned=False)
        return jnp.split(flow[:, :height, :width], len(pairs))

    @nn.compact
    def by_level(self, frames: Sequence[Array], pairs: Sequence[tuple[int, int]]) -> list[Array]:
        """Returns each level's flow (pairs * B, h, w, 2), finest first, for the frames padded to `shape.multiple`."""
        images = pad_to_multiple(jnp.concatenate(frames).astype(self.dtype), self.shape.multiple)
        pyramid = _FeaturePyramid(self.shape, name="moduleFeatures")(images)
        first_indices, second_indices = zip(*pairs, strict=True)
        flow = None
        coarse_to_fine = []
        for level in sorted(pyramid, reverse=True):
            first = _select_frames(pyramid[level], len(frames), first_indices)
            second = _select_frames(pyramid[level], len(frames), second_indices)
            index = level - 2
            flow = _Matching(self.shape, level, name=f"moduleMatching.{index}")(first, second, flow)
            flow = _SubPixel(self.shape, level, name=f"moduleSubpixel.{index}")(first, second, flow)
            flow = _Regularisation(self.shape, level, name=f"moduleRegularization.{index}")(first, second, flow)
            coarse_to_fine.append(flow)
        return [_FLOW_UNIT * flow for flow in reversed(coarse_to_fine)]
