"""The CenterTrack network, with history attention, CenterFusion and PAD-Net as options."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import relu
from jaxtrain.nn.backbones.dla import Dla
from jaxtrain.nn.backbones.pyramid import pyramid
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.nn.behaviour import use_batch_norm_statistics
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.recipes.track.frame_pair import FramePair
from jaxtrain.recipes.track.heads import (
    HEAD_CHANNELS,
    HEATMAP_HEADS,
    SECONDARY_HEADS,
    STRIDE,
    Head,
    Outputs,
    head_weights,
)
from jaxtrain.recipes.track.history import HistoryAttention, HistorySettings, features_at
from jaxtrain.recipes.track.neck import NODE_KERNELS, DlaUp, IdaUp
from jaxtrain.recipes.track.radar import RadarSettings, associate_with_predictions
from jaxtrain.trees import Variables

# The published weights take BGR.
BGR_MEAN = np.array([0.40789654, 0.44719302, 0.47026115])
BGR_STD = np.array([0.28863828, 0.27408164, 0.27809835])
_PRIOR_BIAS = nn.initializers.constant(-4.6)  # Makes every initial probability about 0.01.
_PADNET_WIDTH = 64
# With `chosen_senders`, the heads whose messages each head receives. A head that is not listed receives all.
_PADNET_SENDERS = {
    "hm": (),
    "wh": ("dim", "dep"),
    "rot": ("dim", "dep"),
    "reg": ("amodel_offset",),
    "dim": ("dep", "wh"),
    "dep": ("wh", "dim"),
    "amodel_offset": ("hm", "reg"),
}


@dataclass(frozen=True)
class PadNetSettings:
    """The config's `model.padnet` section."""

    enabled: bool
    chosen_senders: bool
    first_stage_weight: float


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` section, and the few other settings that the network depends on."""

    head_names: tuple[str, ...]  # The single heads that the network has, as keys of `HEAD_CHANNELS`.
    is_tracker: bool  # Whether `model.heads` includes tracking.
    class_count: int
    precision: str
    top_k: int
    backbone: str
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    node: str
    head_width: int
    previous_frame: bool
    prior: bool
    shared_bn: bool
    history: HistorySettings
    radar: RadarSettings
    padnet: PadNetSettings

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.model,
            head_names=tuple(head_weights(config)),
            is_tracker="tracking" in config.model.heads,
            class_count=max(len(config.data.classes), 1),  # The list is empty until the data has been opened.
            precision=config.precision,
            top_k=config.test.top_k,
        )

    @property
    def coarsest_stride(self) -> int:
        return 2 ** (len(self.widths) - 1)

    @property
    def feature_width(self) -> int:
        """The number of channels at stride 4, which the heads read."""
        return self.widths[2]

    @property
    def last_shared_kernel(self) -> str:
        """The name of the last kernel that all heads depend on."""
        tree_count = len(self.depths)
        node = f"ida_up.node_{tree_count - 2}" if tree_count > 2 else "dla_up.ida_0.node_1"
        return f"{node}.{NODE_KERNELS[self.node]}"


class CenterTrack(nn.Module):
    """A backbone and DLA's neck, followed by a head for each quantity that is predicted."""

    settings: ModelSettings
    axis: str | None = None  # The device axis of synchronised BatchNorm.

    def setup(self) -> None:
        norm = partial(BatchNorm, frozen=False, axis=self.axis)
        if self.settings.backbone:
            backbone = find_backbone("model.backbone", self.settings.backbone)
            self.base = backbone.dense_module(self.settings.coarsest_stride, norm, name="base")
            self.pair = FramePair(self.settings.widths[2:], norm)
        else:
            self.base = Dla(self.settings.widths, self.settings.depths, norm)
        self.dla_up = DlaUp(self.settings.node, norm)
        self.ida_up = IdaUp(self.settings.node, norm)

    @nn.compact
    def __call__(self, inputs: Mapping[str, Array]) -> list[Outputs]:
        """Returns the outputs of each stage. Only PAD-Net has two, and the last is the one to decode.

        `dummy_inputs` lists the inputs in training. At inference, `history_features` (B, T, K, C) may replace
        `history_images` and `history_centres`, and the pillars `pc_dep` with `calib` (B, 3, 4) may replace `pc_hm`.
        """
        settings = self.settings
        history_features = self._history_features(inputs) if settings.history.frames else None
        features = self._features(inputs["image"], inputs.get("pre_img"), inputs.get("pre_hm"))

        secondary_names = [name for name in settings.head_names if settings.radar.enabled and name in SECONDARY_HEADS]
        heads = {name: self._make_head(name, features) for name in settings.head_names if name not in secondary_names}
        if settings.padnet.enabled:
            maps = {name: head.apply_dense(features) for name, head in heads.items()}
            return [Outputs.from_maps(maps), self._padnet_stage(maps)]

        outputs = Outputs.from_heads(heads, features)
        if history_features is not None:
            mask = lax.collapse(inputs["history_mask"], 1)
            attended = HistoryAttention(settings.history.sharpness, name="time_att")(
                features, lax.collapse(history_features, 1, 3), mask
            )
            del outputs.heatmaps["hm"]
            outputs.heatmaps["hm_old"] = heads["hm"].apply_dense(attended)
            outputs.heatmaps["hm_new"] = heads["hm"].apply_dense(features - attended)
        if secondary_names:
            fused = jnp.concatenate([features, self._radar_features(inputs, outputs)], axis=-1)
            secondary_heads = {name: self._make_head(name, fused, hidden_layers=3) for name in secondary_names}
            outputs = outputs.merge(Outputs.from_heads(secondary_heads, fused))
        return [outputs]

    def object_features(self, images: Array, centres: Array) -> Array:
        """Returns the features (B, K, C) of images (B, H, W, 3) at centres (B, K, 2) on the output grid.

        It uses the image alone, without a previous frame or a prior heatmap.
        """
        return features_at(self._features(images), centres)

    @property
    def _dtype(self) -> DTypeLike:
        return compute_dtype(self.settings.precision)

    def _normalise(self, images: Array) -> Array:
        if self.settings.backbone:
            return imagenet_normalise(images).astype(self._dtype)
        return ((images[..., ::-1] / 255 - BGR_MEAN) / BGR_STD).astype(self._dtype)

    def _features(self, images: Array, previous: Array | None = None, prior: Array | None = None) -> Array:
        images = self._normalise(images)
        previous = None if previous is None else self._normalise(previous)
        prior = None if prior is None else prior.astype(self._dtype)
        if self.settings.backbone:
            strides = [2**level for level in range(2, len(self.settings.widths))]
            previous_maps = None
            if previous is not None:
                with self._side_pass():
                    previous_maps = lax.stop_gradient(pyramid(self.base, previous, strides))
            maps = self.pair(pyramid(self.base, images, strides), previous_maps, prior)
        else:
            stems = {"pre_img_layer": previous, "pre_hm_layer": prior}
            maps = self.base(images, more_stems={name: x for name, x in stems.items() if x is not None})
        return self.ida_up(self.dla_up(maps))[-1]

    @nn.nowrap
    def _side_pass(self) -> AbstractContextManager:
        """Keeps a pass over earlier frames out of BatchNorm's running statistics."""
        return use_batch_norm_statistics("batch" if self.is_mutable_collection("batch_stats") else "running")

    def _history_features(self, inputs: Mapping[str, Array]) -> Array:
        """Returns the features (B, T, K, C) of the objects in the earlier frames."""
        if "history_features" in inputs:
            return inputs["history_features"].astype(self._dtype)
        images = lax.collapse(inputs["history_images"], 0, 2)
        centres = lax.collapse(inputs["history_centres"], 0, 2)
        # This pass uses one stem of three, so its statistics would corrupt the running ones of the main pass.
        with self._side_pass():
            features = self.object_features(images, centres).reshape(*inputs["history_mask"].shape, -1)
        return lax.stop_gradient(features) if self.settings.history.frozen else features

    def _radar_features(self, inputs: Mapping[str, Array], outputs: Outputs) -> Array:
        """Returns the radar maps (B, H, W, 3), associated with the labels in training and otherwise with `outputs`."""
        if "pc_hm" in inputs:
            return inputs["pc_hm"].astype(self._dtype)
        radar_maps = associate_with_predictions(
            outputs, inputs["pc_dep"], inputs["calib"], self.settings.top_k, self.settings.radar.depth_unit
        )
        return radar_maps.astype(self._dtype)

    def _make_head(self, name: str, features: Array, hidden_layers: int = 1, prefix: str = "") -> Head:
        """Creates the parameters of a head that reads `features`."""
        output_width = HEAD_CHANNELS[name] or self.settings.class_count
        widths = [features.shape[-1], *[self.settings.head_width] * hidden_layers, output_width]
        layers = []
        for index, (in_width, out_width) in enumerate(pairwise(widths)):
            layer_name = f"{prefix}{name}.{2 * index}"  # In the original's names, the ReLUs take the odd numbers.
            size = 3 if index == 0 else 1
            is_heatmap_output = index == hidden_layers and name in HEATMAP_HEADS
            bias_init = _PRIOR_BIAS if is_heatmap_output else nn.initializers.zeros
            kernel = self.param(f"{layer_name}.kernel", TORCH_DEFAULT, (size, size, in_width, out_width))
            bias = self.param(f"{layer_name}.bias", bias_init, (out_width,))
            layers.append((kernel, bias))
        return Head(layers)

    def _padnet_stage(self, maps: dict[str, Array]) -> Outputs:
        """Refines the first stage's maps as PAD-Net does (Xu et al., 2018): heads exchange gated messages."""

        def conv(part: str, head_name: str, x: Array) -> Array:
            return Conv(_PADNET_WIDTH, 3, kernel_init=TORCH_DEFAULT, name=f"padnet.{part}.{head_name}")(x)

        head_features = {name: relu(conv("feature", name, x.astype(self._dtype))) for name, x in maps.items()}
        messages = {name: conv("message", name, x) for name, x in head_features.items()}
        outputs = []
        for name, features in head_features.items():
            senders = [sender for sender in messages if sender != name]
            if self.settings.padnet.chosen_senders and name in _PADNET_SENDERS:
                senders = [sender for sender in senders if sender in _PADNET_SENDERS[name]]
            received = sum(messages[sender] for sender in senders)
            features += nn.sigmoid(conv("gate", name, features)) * received
            head = self._make_head(name, features, prefix="padnet.head.")
            outputs.append(Outputs.from_heads({name: head}, features))
        return reduce(Outputs.merge, outputs)


def dummy_inputs(settings: ModelSettings, height: int, width: int) -> dict[str, np.ndarray]:
    """Returns the network's training inputs as zeros, for a batch of one. Images are RGB from 0 to 255."""
    shapes: dict[str, tuple[int, ...]] = {"image": (height, width, 3)}
    if settings.is_tracker and settings.previous_frame:
        shapes["pre_img"] = (height, width, 3)
    if settings.is_tracker and settings.prior:
        shapes["pre_hm"] = (height, width, 1)
    history = settings.history
    if history.frames:
        shapes["history_images"] = (history.frames, height, width, 3)
        shapes["history_centres"] = (history.frames, history.slots, 2)
        shapes["history_mask"] = (history.frames, history.slots)
    if settings.radar.enabled:
        shapes["pc_hm"] = (height // STRIDE, width // STRIDE, 3)
    return {name: np.zeros((1, *shape), np.float32) for name, shape in shapes.items()}


def training_input_names(settings: ModelSettings) -> set[str]:
    return set(dummy_inputs(settings, STRIDE, STRIDE))


def init_variables(settings: ModelSettings, key: Array) -> Variables:
    side = settings.coarsest_stride
    return dict(CenterTrack(settings).init(key, dummy_inputs(settings, side, side)))
