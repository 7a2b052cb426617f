"""A shared encoder with depth and segmentation decoders, and a pose network. Images are (B, H, W, 3) in [0, 1].

Every parameter's name starts with its group: `encoder`, `depth`, `segmentation` or `pose`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import relu
from jaxtrain.nn.backbones.pyramid import pyramid
from jaxtrain.nn.backbones.registry import BACKBONES, find_backbone
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import BatchNorm, Norm, RunningNorm
from jaxtrain.recipes.segdepth.decoder import (
    STAGES,
    Decoder,
    DecoderSettings,
    DisparityHead,
    GatedExchange,
    HeadSettings,
    SegmentationHead,
    StageMaps,
)
from jaxtrain.recipes.segdepth.geometry import pose_matrix
from jaxtrain.trees import Variables

# These are built as in the original: at any width, with their stem's map, and with Monodepth2's normalisation.
RESNETS = ("resnet10", "resnet18", "resnet34", "resnet50", "resnet101")
_EXCHANGE_STAGE = 2  # PAD's two decoders exchange features after this stage.
_Conv = partial(Conv, kernel_init=TORCH_DEFAULT)


@dataclass(frozen=True)
class PoseSettings:
    """The config's `model.pose` section."""

    frames: str
    name: str
    width: int


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` section, and the other settings that decide the architecture."""

    name: str
    width: int
    dilated: bool
    frozen_statistics: bool
    decoder: DecoderSettings
    depth: bool
    segmentation: str
    head: HeadSettings
    pose: PoseSettings
    class_count: int
    has_pose_network: bool  # The self-supervised depth loss needs it.
    has_imagenet_encoder: bool  # The feature distance needs this frozen copy of the encoder.
    precision: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.model,
            class_count=len(config.data.classes),
            has_pose_network=bool(config.loss.weights.mono),
            has_imagenet_encoder=bool(config.loss.weights.feature),
            precision=config.precision,
        )


class Outputs(NamedTuple):
    """What the model predicts for a batch of images. A list is empty if the model lacks that decoder."""

    features: Array  # The encoder's last feature map.
    disparities: list[Array]  # float32 (B, h, w, 1) at four scales, from the finest.
    logits: list[Array]  # float32 (B, H, W, C), followed in PAD by smaller intermediate ones.

    def finest_disparity(self) -> Array:
        """Returns the disparity (B, H, W) at the image's size."""
        return self.disparities[0][..., 0]


class SegDepthNet(nn.Module):
    """All of the trained networks."""

    settings: ModelSettings
    axis: str | None = None  # The device axis that BatchNorm synchronises its statistics over.

    @nn.compact
    def __call__(
        self, images: Array, dropout_keys: Array | None = None, neighbours: Array | None = None
    ) -> tuple[Outputs, Array | None]:
        """Returns the outputs and, given the previous and next frames (B, 2, H, W, 3), their poses (B, 2, 4, 4)."""
        settings = self.settings
        norm = partial(BatchNorm, False, self.axis)
        encoder_norm = partial(RunningNorm, False) if settings.frozen_statistics else norm
        encoder = _build_encoder(settings, norm=encoder_norm, name="encoder")
        skips = [images, *_encode(settings, encoder, images, dropout_keys)]

        if settings.segmentation == "pad":
            depth_maps, logits = self._decode_with_exchange(skips, dropout_keys, norm)
        else:
            depth_maps, logits = self._decode_separately(skips, dropout_keys, norm)
        disparities = DisparityHead(name="depth.disparity")(depth_maps) if settings.depth else []
        outputs = Outputs(skips[-1], disparities, [output.astype(jnp.float32) for output in logits])
        poses = None if neighbours is None else self._estimate_poses(images, neighbours, norm)
        return outputs, poses

    def _decode_separately(
        self, skips: list[Array], dropout_keys: Array | None, norm: Norm
    ) -> tuple[StageMaps, list[Array]]:
        """Returns the depth decoder's feature maps and the segmentation logits."""
        settings = self.settings

        def decode(name: str) -> StageMaps:
            return Decoder(settings.decoder, norm, name=name)(skips[-1], skips, STAGES, dropout_keys)

        logits = []
        if settings.segmentation == "plain":
            head = SegmentationHead(settings.head, settings.class_count, norm, name="segmentation.head")
            logits.append(head(decode("segmentation.decoder"), dropout_keys))
        depth_maps = decode("depth.decoder") if settings.depth else {}
        return depth_maps, logits

    def _decode_with_exchange(
        self, skips: list[Array], dropout_keys: Array | None, norm: Norm
    ) -> tuple[StageMaps, list[Array]]:
        """Returns the depth decoder's feature maps and the segmentation logits, with PAD's exchange between them."""
        depth_decoder = Decoder(self.settings.decoder, norm, name="depth.decoder")
        label_decoder = Decoder(self.settings.decoder, norm, name="segmentation.decoder")
        early_stages = [stage for stage in STAGES if stage >= _EXCHANGE_STAGE]
        late_stages = [stage for stage in STAGES if stage < _EXCHANGE_STAGE]

        depth_maps = depth_decoder(skips[-1], skips, early_stages, dropout_keys)
        label_maps = label_decoder(skips[-1], skips, early_stages, dropout_keys)
        depth_features = depth_maps[_EXCHANGE_STAGE]
        label_features = label_maps[_EXCHANGE_STAGE]

        fused_for_depth = depth_features + GatedExchange(name="depth.exchange")(label_features)
        depth_maps |= depth_decoder(fused_for_depth, skips, late_stages, dropout_keys)
        fused_for_labels = label_features + GatedExchange(name="segmentation.exchange")(depth_features)
        label_maps |= label_decoder(fused_for_labels, skips, late_stages, dropout_keys)

        final_logits = _Conv(self.settings.class_count, name="segmentation.logits")(label_maps[0])
        intermediate_logits = _Conv(self.settings.class_count, name="segmentation.intermediate")(label_features)
        return depth_maps, [final_logits, intermediate_logits]

    def _estimate_poses(self, images: Array, neighbours: Array, norm: Norm) -> Array:
        """Returns the transforms (B, 2, 4, 4) from the image's camera to the previous and to the next frame's."""
        pose_network = _PoseNetwork(self.settings, norm, name="pose")
        previous, following = jnp.unstack(neighbours, axis=1)
        if self.settings.pose.frames == "all":
            return pose_matrix(pose_network(previous, images, following))
        # The network always sees a pair in temporal order, so the motion from the previous frame must be inverted.
        to_previous = pose_matrix(pose_network(previous, images)[:, 0], inverted=True)
        to_following = pose_matrix(pose_network(images, following)[:, 0])
        return jnp.stack([to_previous, to_following], 1)


class _PoseNetwork(nn.Module):
    """Monodepth2's pose network, which is a ResNet over the stacked frames."""

    settings: ModelSettings
    norm: Norm

    @nn.compact
    def __call__(self, *frames: Array) -> Array:
        """Returns two poses (B, 2, 6), each an axis-angle rotation and a translation."""
        pose = self.settings.pose
        encoder = BACKBONES[pose.name].build(width=pose.width, norm=self.norm, name="encoder")
        x = encoder(_normalise_images(self.settings, jnp.concatenate(frames, -1)))[-1]
        for index, kernel_size in enumerate((1, 3, 3)):
            x = relu(_Conv(4 * pose.width, kernel_size, name=f"decoder.{index}")(x))
        x = _Conv(12, name="decoder.3")(x).mean((1, 2), jnp.float32)
        return 0.01 * x.reshape(-1, 2, 6)


def init_variables(model: ModelSettings, key: Array) -> Variables:
    images = jnp.zeros((1, 32, 32, 3))
    neighbours = jnp.zeros((1, 2, 32, 32, 3)) if model.has_pose_network else None
    variables = dict(SegDepthNet(model).init(key, images, None, neighbours))
    if model.has_imagenet_encoder:
        variables["fixed"] = {"imagenet": _build_encoder(model).init(key, images)}
    return variables


def run_inference(model: ModelSettings, variables: Variables, images: Array, neighbours: Array | None = None) -> Any:
    """Runs `SegDepthNet` in evaluation mode, and returns its outputs and poses."""
    trained_variables = {"params": variables["params"], "batch_stats": variables["batch_stats"]}
    return SegDepthNet(model).apply(trained_variables, images, None, neighbours)


def imagenet_features(model: ModelSettings, variables: Variables, images: Array) -> Array:
    """Returns the last feature map of the frozen ImageNet encoder."""
    return _encode(model, _build_encoder(model).bind(variables["fixed"]["imagenet"]), images)[-1]


def _build_encoder(model: ModelSettings, **options: Any) -> nn.Module:
    backbone = find_backbone("model.name", model.name)
    if model.name in RESNETS:
        return backbone.build(width=model.width, dilated=model.dilated, with_stem=True, **options)
    return backbone.dense_module(16 if model.dilated else 32, **options)


def _encode(model: ModelSettings, encoder: nn.Module, images: Array, keys: Array | None = None) -> list[Array]:
    """Returns the maps at strides 2, 4, 8 and 16, and the deepest one."""
    if model.name in RESNETS:
        return encoder(_normalise_images(model, images))
    normalised = imagenet_normalise(255 * images).astype(compute_dtype(model.precision))
    return pyramid(encoder, normalised, (2, 4, 8, 16, 16 if model.dilated else 32), keys)


def _normalise_images(model: ModelSettings, images: Array) -> Array:
    """Applies Monodepth2's normalisation, which is the same for all channels, and casts to the compute dtype."""
    return ((images - 0.45) / 0.225).astype(compute_dtype(model.precision))
