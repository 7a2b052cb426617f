"""PVDNet (Son et al., 2021), under the original's tensor names. Its images are in [-1, 1]."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import Conv, TransposedConv
from jaxtrain.nn.liteflownet import LiteFlowNet, Shape
from jaxtrain.nn.resize import padded_to_multiple
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.deblur.pixel_volume import grey, pixel_volume
from jaxtrain.trees import Tensors, Variables

_Conv = partial(Conv, bias_init=nn.initializers.zeros)
_GAIN = 4  # Makes differences about as large as the images were.
_ORIGINALS_PREFIXES = {"PVDNet.": "", "BIMNet.": "flow.params."}


def _two_convs(x: Array, name: str, width: int) -> Array:
    return relu(_Conv(width, 3, name=f"{name}.2")(relu(_Conv(width, 3, name=f"{name}.0")(x))))


def _local_mean(x: Array, side: int) -> Array:
    return nn.avg_pool(jnp.pad(x, [(0, 0), *[(side // 2,) * 2] * 2, (0, 0)], "edge"), (side, side))


def _comparisons(current: Array, neighbour: Array) -> Array:
    """(B, H, W, 2): how much sharper a neighbour is, and how badly it fits. A narrow network learns squares slowly."""

    def energy(x: Array) -> Array:
        return jnp.log(_local_mean(x**2, 9) + 1e-5) / 2

    own, other = grey(current)[..., None], grey(neighbour)[..., None]
    detail, others_detail = (energy(x - _local_mean(x, 3)) for x in (own, other))
    return jnp.concatenate([others_detail - detail, (energy(other - own) - detail) / 2], -1)


class PVDNet(nn.Module):
    width: int = 64
    deep_width: int = 128
    blocks: int = 12
    differences: bool = False
    aligned: bool = False
    start_neutral: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, volume: Array, blurry: Array) -> Array:
        """(B, H, W, 25) and the previous, current and next frame (B, 3, H, W, 3) -> float32 (B, H, W, 3)."""
        (previous, current, following), width = jnp.unstack(blurry, axis=1), self.width
        frames = jnp.concatenate([current, previous, following], -1)
        if self.differences:
            around = jnp.tile(_local_mean(current, 7), 3)
            volume, frames = _GAIN * (volume - grey(current)[..., None]), _GAIN * (frames - around)
        if self.aligned:
            frames = jnp.concatenate([frames, _comparisons(current, previous), _comparisons(current, following)], -1)
        volume, frames = (padded_to_multiple(x.astype(self.dtype), 4) for x in (volume, frames))
        joined = jnp.concatenate([_two_convs(volume, "PV_dec", width), _two_convs(frames, "img_dec", width // 2)], -1)
        full = _Conv(width, 5, name="d0")(joined)
        half = _Conv(width, 5, name="d1.2")(relu(_Conv(width, 5, 2, name="d1.0")(full)))
        x = relu(_Conv(2 * width, 5, 2, name="temp.0")(half))
        x = quarter = relu(_Conv(self.deep_width, 5, name="temp.2")(x))
        for block in range(self.blocks):
            x += _two_convs(x, f"RBs.{block}", self.deep_width)
        x = relu(_Conv(self.deep_width, 3, name="RB_end.0")(x)) + quarter
        for name, skip in (("dconv1", half), ("dconv2", full)):
            x = relu(_Conv(width, 5, name=f"{name}_end.1")(relu(TransposedConv(width, name=name)(x) + skip)))
        start = nn.initializers.zeros if self.start_neutral else nn.initializers.xavier_uniform()
        x = _Conv(5 if self.aligned else 3, 5, kernel_init=start, name="end")(x)
        x = x[:, : current.shape[1], : current.shape[2]]
        if self.aligned:  # Two more channels say how much of each neighbour to mix in.
            x = x[..., :3] + _GAIN * (x[..., 3:4] * (previous - current) + x[..., 4:] * (following - current))
        return current + x


def network(config: ConfigDict) -> PVDNet:
    return PVDNet(**config.model, dtype=compute_dtype(config.precision))


def random_variables(config: ConfigDict, key: Array) -> Variables:
    return dict(network(config).init(key, jnp.zeros((1, 4, 4, 25)), jnp.zeros((1, 3, 4, 4, 3))))


def signed(pixels: Any) -> Array:
    return pixels / 127.5 - 1


def as_pixels(images: Array) -> Array:
    return ((jnp.nan_to_num(images).clip(-1, 1) + 1) * 127.5).round().astype(jnp.uint8)


def restored(config: ConfigDict, variables: Variables, blurry: Array, earlier: Array, follows: Array) -> Array:
    """The middle one of three uint8 frames (B, 3, H, W, 3), made sharp.

    `earlier` (B, H, W) is the last output's grey. In rows where it is not the one that this frame `follows` (B,), the
    previous blurry frame stands in.
    """
    flow_network = LiteFlowNet(Shape(**config.flow.model), compute_dtype(config.precision))
    flow_to: Any = partial(flow_network.apply, variables["frozen"]["flow"], blurry[:, 1] / 255)
    (previous, current, following), back = jnp.unstack(signed(blurry), axis=1), flow_to(blurry[:, 0] / 255)
    volume = pixel_volume(jnp.where(follows[:, None, None], earlier, grey(previous)), back, grey(current))
    if config.model.aligned:
        previous, following = _onto(current, previous, back), _onto(current, following, flow_to(blurry[:, 2] / 255))
    frames = jnp.stack([previous, current, following], 1)
    output: Any = network(config).apply({"params": variables["params"]}, volume, frames)
    return output


def _onto(current: Array, neighbour: Array, flow: Array) -> Array:
    """Where the flow leaves the frame, the current one stands in."""
    warped, mask = warp(neighbour, flow)
    return warped + (1 - mask) * current


def adapt_tensors(tensors: Tensors) -> Tensors:
    """The original's files hold both networks."""

    def renamed(name: str) -> str:
        prefix = name[: name.find(".") + 1]
        return _ORIGINALS_PREFIXES.get(prefix, prefix) + name.removeprefix(prefix)

    return {renamed(name): x for name, x in tensors.items()}
