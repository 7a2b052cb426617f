"""The network with all its variants, and where its first weights come from."""

import re
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import relu
from jaxtrain.nn.backbones.dla import Dla
from jaxtrain.nn.behaviour import normalising_by
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.patterns import matches
from jaxtrain.recipes.track import radar
from jaxtrain.recipes.track.heads import CHANNELS, HEAT_MAPS, STRIDE, WITH_RADAR, Head, Outputs, applied, from_maps
from jaxtrain.recipes.track.heads import loss_weights as heads_of
from jaxtrain.recipes.track.history import HistoryAttention, features_at
from jaxtrain.recipes.track.neck import NODES, Aggregation, Upward
from jaxtrain.trees import Tensors, Variables, named_leaves
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch, misfits

# Of BGR, which the published weights take.
MEAN, DEVIATION = np.array([0.40789654, 0.44719302, 0.47026115]), np.array([0.28863828, 0.27408164, 0.27809835])
REPLACEABLE = (*(f"{head}.*" for head in CHANNELS), "base.pre_*", "time_att.*", "padnet.*")
_RARE = nn.initializers.constant(-4.6)  # At first, one cell in a hundred is taken for an object.
_PADNET_WIDTH = 64
_SENDERS = {"hm": (), "wh": ("dim", "dep"), "rot": ("dim", "dep"), "reg": ("amodel_offset",), "dim": ("dep", "wh")}
_SENDERS |= {"dep": ("wh", "dim"), "amodel_offset": ("hm", "reg")}


class CenterTrack(nn.Module):
    config: Any
    axis: str | None = None  # The devices that BatchNorm takes its statistics over.

    def setup(self) -> None:
        model, norm = self.config.model, partial(BatchNorm, False, self.axis)
        self.base = Dla(model.widths, model.depths, norm)
        self.dla_up, self.ida_up = Upward(model.node, norm), Aggregation(model.node, norm)

    @nn.compact
    def __call__(self, inputs: Mapping[str, Array]) -> list[Outputs]:
        """Each stage's outputs; the last are decoded. What the inputs are is in `blank_inputs`.

        `history_features` (B, T, K, C) may stand in for the history's images and centres. Without `pc_hm`, the radar's
        pillars, `pc_dep`, are matched to the first stage's objects, which takes `calib` (B, 3, 4).
        """
        model = self.config.model
        remembered = self._remembered(inputs) if model.history.frames else None
        stems = {"base_layer": self._normalised(inputs["image"])}
        stems |= {"pre_img_layer": self._normalised(inputs["pre_img"])} if "pre_img" in inputs else {}
        stems |= {"pre_hm_layer": inputs["pre_hm"].astype(self._dtype)} if "pre_hm" in inputs else {}
        features = self._features(stems)

        late = [name for name in heads_of(self.config) if model.radar.enabled and name in WITH_RADAR]
        heads = {name: self._head(name, features) for name in heads_of(self.config) if name not in late}
        if model.padnet.enabled:
            return self._distilled({name: head.everywhere(features) for name, head in heads.items()})
        outputs = applied(heads, features)
        if remembered is not None:
            real = lax.collapse(inputs["history_mask"], 1)
            old = HistoryAttention(name="time_att")(features, lax.collapse(remembered, 1, 3), real)
            del outputs.maps["hm"]
            outputs.maps.update(hm_old=heads["hm"].everywhere(old), hm_new=heads["hm"].everywhere(features - old))
        if late:
            matched = inputs["pc_hm"] if "pc_hm" in inputs else radar.matched_to_outputs(self.config, outputs, inputs)
            features = jnp.concatenate([features, matched.astype(self._dtype)], axis=-1)
            outputs = outputs.joined(applied({name: self._head(name, features, 3) for name in late}, features))
        return [outputs]

    def object_features(self, images: Array, centres: Array) -> Array:
        """(B, K, C) of images (B, H, W, 3) alone, at centres (B, K, 2) on the grid."""
        return features_at(self._features({"base_layer": self._normalised(images)}), centres)

    def _remembered(self, inputs: Mapping[str, Array]) -> Array:
        if "history_features" in inputs:
            return inputs["history_features"].astype(self._dtype)
        images, centres = (lax.collapse(inputs[f"history_{name}"], 0, 2) for name in ("images", "centres"))
        # With one stem of three, this pass has other statistics, which would spoil the main pass's running ones.
        with normalising_by("batch" if self.is_mutable_collection("batch_stats") else "running"):
            features = self.object_features(images, centres).reshape(*inputs["history_mask"].shape, -1)
        return lax.stop_gradient(features) if self.config.model.history.frozen else features

    @property
    def _dtype(self) -> Any:
        return compute_dtype(self.config.precision)

    def _normalised(self, images: Array) -> Array:
        return ((images[..., ::-1] / 255 - MEAN) / DEVIATION).astype(self._dtype)

    def _features(self, stems: Mapping[str, Array]) -> Array:
        return self.ida_up(self.dla_up(self.base(stems)))[-1]

    def _head(self, name: str, features: Array, depth: int = 1, prefix: str = "") -> Head:
        outputs = CHANNELS[name] or max(len(self.config.data.classes), 1)
        widths, layers = [features.shape[-1], *[self.config.model.head_width] * depth, outputs], []
        for layer in range(depth + 1):
            key, size = f"{prefix}{name}.{2 * layer}", 1 if layer else 3
            kernel = self.param(f"{key}.kernel", TORCH_DEFAULT, (size, size, *widths[layer : layer + 2]))
            start = _RARE if layer == depth and name in HEAT_MAPS else nn.initializers.zeros
            layers.append((kernel, self.param(f"{key}.bias", start, kernel.shape[-1:])))
        return Head(layers)

    def _distilled(self, maps: dict[str, Array]) -> list[Outputs]:
        """PAD-Net (Xu et al., 2018): a second stage in which each head hears, through a gate, of the others."""

        def conv(part: str, name: str, x: Array) -> Array:
            return Conv(_PADNET_WIDTH, 3, kernel_init=TORCH_DEFAULT, name=f"padnet.{part}.{name}")(x)

        own, parts = {name: relu(conv("feature", name, x.astype(self._dtype))) for name, x in maps.items()}, []
        messages = {name: conv("message", name, x) for name, x in own.items()}
        for name, x in own.items():
            senders = _SENDERS.get(name, maps) if self.config.model.padnet.chosen_senders else maps
            heard = sum(message for sender, message in messages.items() if sender != name and sender in senders)
            x += nn.sigmoid(conv("gate", name, x)) * heard
            parts.append(applied({name: self._head(name, x, prefix="padnet.head.")}, x))
        return [from_maps(maps), reduce(Outputs.joined, parts)]


def blank_inputs(config: ConfigDict, height: int, width: int) -> dict[str, np.ndarray]:
    """What this model takes in training, for one example. Images are RGB from 0 to 255."""
    model, history = config.model, (config.model.history.frames, config.model.history.slots)
    shapes: dict[str, tuple[int, ...]] = {"image": (height, width, 3)}
    if "tracking" in model.heads:
        shapes |= {"pre_img": (height, width, 3)} if model.previous_frame else {}
        shapes |= {"pre_hm": (height, width, 1)} if model.prior else {}
    if model.history.frames:
        shapes |= {"history_images": (history[0], height, width, 3), "history_centres": (*history, 2)}
        shapes |= {"history_mask": history}
    shapes |= {"pc_hm": (height // STRIDE, width // STRIDE, 3)} if model.radar.enabled else {}
    return {name: np.zeros((1, *shape), np.float32) for name, shape in shapes.items()}


def coarsest_stride(config: ConfigDict) -> int:
    return 2 ** (len(config.model.widths) - 1)


def random_variables(config: ConfigDict, key: Array) -> Variables:
    return dict(CenterTrack(config).init(key, blank_inputs(config, *[coarsest_stride(config)] * 2)))


def last_shared_kernel(model: ConfigDict) -> str:
    node = f"ida_up.node_{len(model.depths) - 2}" if len(model.depths) > 2 else "dla_up.ida_0.node_1"
    return f"{node}.{NODES[model.node]}"


def pretrained_backbone(source: str, shapes: Variables) -> Variables:
    """From an ImageNet classifier's file, which has no further stems and may lack the projections that go unused."""
    if not source:
        return {}
    tensors = {f"base.{name.removeprefix('base.')}": x for name, x in read_pretrained(source).items()}
    backbone = {name: leaf for name, leaf in named_leaves(shapes).items() if matches(name, ["*s.base.*"])}
    absent = misfits(backbone, tensors, ["base.pre_*", "base.level[34].project.*"])
    wanted = {name: leaf for name, leaf in backbone.items() if name not in absent}
    return from_torch(wanted, tensors, f"model.pretrained={source}")


def adapted(config: ConfigDict, tensors: Tensors) -> Tensors:
    """Without the ImageNet classifier that the originals' files keep, and without one fork's roots."""
    renamed = {re.sub(r"^backbone\.", "base.", name.removeprefix("neck.")): x for name, x in tensors.items()}
    for name in (f"{head}.0.weight" for head in WITH_RADAR if config.model.radar.widen):
        if name in renamed and renamed[name].shape[1] == config.model.widths[2]:
            renamed[name] = np.pad(renamed[name], ((0, 0), (0, 3), (0, 0), (0, 0)))
    return {name: x for name, x in renamed.items() if not name.startswith("base.fc.")}
