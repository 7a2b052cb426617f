"""One recurrent step of deblurring: the frozen flow network, the pixel volume, and then PVDNet."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.liteflownet import FlowNetSettings, LiteFlowNet
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.deblur.network import PVDNet
from jaxtrain.recipes.deblur.pixel_volume import CANDIDATES, pixel_volume, to_grey
from jaxtrain.trees import Tensors, Variables


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` section, with the flow network's architecture and the precision."""

    width: int
    deep_width: int
    blocks: int
    differences: bool
    aligned: bool
    start_neutral: bool
    flow_shape: FlowNetSettings
    precision: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls, config.model, flow_shape=FlowNetSettings(**config.flow.model), precision=config.precision
        )


def _build_network(model: ModelSettings) -> PVDNet:
    return PVDNet(
        width=model.width,
        deep_width=model.deep_width,
        blocks=model.blocks,
        differences=model.differences,
        aligned=model.aligned,
        start_neutral=model.start_neutral,
        dtype=compute_dtype(model.precision),
    )


def init_variables(model: ModelSettings, key: Array) -> Variables:
    volume = jnp.zeros((1, 4, 4, CANDIDATES))
    blurry = jnp.zeros((1, 3, 4, 4, 3))
    return dict(_build_network(model).init(key, volume, blurry))


def from_uint8(pixels: Array) -> Array:
    """Maps 0..255 to [-1, 1]."""
    return pixels / 127.5 - 1


def to_uint8(images: Array) -> Array:
    """Maps [-1, 1] to 0..255."""
    return ((jnp.nan_to_num(images).clip(-1, 1) + 1) * 127.5).round().astype(jnp.uint8)


def restore_frame(
    model: ModelSettings, variables: Variables, blurry: Array, last_output: Array, has_last_output: Array
) -> Array:
    """Returns the middle one of three uint8 frames (B, 3, H, W, 3), deblurred, as (B, H, W, 3) in about [-1, 1].

    `last_output` (B, H, W) is the restored previous frame in grey. In rows where `has_last_output` (B,) is false, the
    blurry previous frame takes its place.
    """
    flow_network = LiteFlowNet(model.flow_shape, compute_dtype(model.precision))
    estimate_flow_to: Any = partial(flow_network.apply, variables["frozen"]["flow"], blurry[:, 1] / 255)
    previous, current, following = jnp.unstack(from_uint8(blurry), axis=1)
    backward_flow = estimate_flow_to(blurry[:, 0] / 255)
    previous_grey = jnp.where(has_last_output[:, None, None], last_output, to_grey(previous))
    volume = pixel_volume(previous_grey, backward_flow, to_grey(current))
    if model.aligned:
        previous = _warp_onto(current, previous, backward_flow)
        forward_flow = estimate_flow_to(blurry[:, 2] / 255)
        following = _warp_onto(current, following, forward_flow)
    frames = jnp.stack([previous, current, following], 1)
    output: Any = _build_network(model).apply({"params": variables["params"]}, volume, frames)
    return output


def _warp_onto(current: Array, neighbour: Array, flow: Array) -> Array:
    """Warps a neighbour onto the current frame, which fills in wherever the flow points outside the frame."""
    warped, mask = warp(neighbour, flow)
    return warped + (1 - mask) * current


def adapt_tensors(tensors: Tensors) -> Tensors:
    """Renames the tensors of the original's checkpoints, which hold both PVDNet and its flow network, BIMNet."""
    return {_rename_original_tensor(name): tensor for name, tensor in tensors.items()}


def _rename_original_tensor(name: str) -> str:
    if name.startswith("BIMNet."):
        return "flow.params." + name.removeprefix("BIMNet.")
    return name.removeprefix("PVDNet.")
