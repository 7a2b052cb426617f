"""The networks, in the groups `encoder`, `depth`, `segmentation` and `pose`. Images are (B, H, W, 3) in [0, 1]."""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import relu
from jaxtrain.nn.classifier import BACKBONES
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv
from jaxtrain.nn.norms import BatchNorm, Norm
from jaxtrain.recipes.segdepth.decoder import STAGES, Decoder, Disparities, Exchange, PlainHead
from jaxtrain.recipes.segdepth.geometry import rigid_motion
from jaxtrain.trees import Variables

ENCODERS = ("resnet10", "resnet18", "resnet34", "resnet50", "resnet101")
_EXCHANGE = 2  # The stage after which PAD's decoders exchange features.


class Outputs(NamedTuple):
    features: Array  # The encoder's last map.
    disparities: list[Array]  # From the finest; empty without a depth decoder.
    logits: list[Array]  # float32. The final ones and, of PAD, smaller intermediate ones; empty without a head.


def _centred(config: ConfigDict, images: Array) -> Array:
    return ((images - 0.45) / 0.225).astype(compute_dtype(config.precision))


def _encoder(config: ConfigDict, **options: Any) -> nn.Module:
    model = config.model
    return BACKBONES[model.name](width=model.width, dilated=model.dilated, with_stem=True, **options)


class _RunningNorm(BatchNorm):
    def __call__(self, x: Array, *_: Any, **__: Any) -> Array:
        return super().__call__(x, "running")


class _Pose(nn.Module):
    config: ConfigDict
    norm: Norm

    @nn.compact
    def __call__(self, *frames: Array) -> Array:
        """(B, 2, 6): twice an axis-angle and a translation."""
        settings, conv = self.config.model.pose, partial(Conv, kernel_init=TORCH_DEFAULT)
        encoder = BACKBONES[settings.name](width=settings.width, norm=self.norm, name="encoder")
        x = encoder(_centred(self.config, jnp.concatenate(frames, -1)))[-1]
        for index, size in enumerate((1, 3, 3)):
            x = relu(conv(4 * settings.width, size, name=f"decoder.{index}")(x))
        return 0.01 * conv(12, name="decoder.3")(x).mean((1, 2), jnp.float32).reshape(-1, 2, 6)


class Networks(nn.Module):
    config: ConfigDict
    axis: str | None = None  # The devices that BatchNorm takes its statistics over.

    @nn.compact
    def __call__(
        self, images: Array, keys: Array | None = None, neighbours: Array | None = None
    ) -> tuple[Outputs, Any]:
        """With `neighbours` (B, 2, H, W, 3), also the motions (B, 2, 4, 4) to the previous and to the next frame."""
        model, norm = self.config.model, partial(BatchNorm, False, self.axis)
        encoder_norm = partial(_RunningNorm, False) if model.frozen_statistics else norm
        skips = [images, *_encoder(self.config, norm=encoder_norm, name="encoder")(_centred(self.config, images))]
        decode = self._exchanging if model.segmentation == "pad" else self._separately
        of_depth, logits = decode(skips, keys, norm)
        disparities = Disparities(name="depth.disparity")(of_depth) if model.depth else []
        outputs = Outputs(skips[-1], disparities, [x.astype(jnp.float32) for x in logits])
        return outputs, None if neighbours is None else self._motions(images, neighbours, norm)

    def _separately(self, skips: list[Array], keys: Array | None, norm: Norm) -> tuple[dict, list[Array]]:
        def decoded(group: str) -> dict:
            return Decoder(model.decoder, norm, name=f"{group}.decoder")(skips[-1], skips, STAGES, keys)

        model, logits = self.config.model, []
        if model.segmentation == "plain":
            head = PlainHead(model.head, len(self.config.data.classes), norm, name="segmentation.head")
            logits.append(head(decoded("segmentation"), keys))
        return decoded("depth") if model.depth else {}, logits

    def _exchanging(self, skips: list[Array], keys: Array | None, norm: Norm) -> tuple[dict, list[Array]]:
        depth, labels = (
            Decoder(self.config.model.decoder, norm, name=f"{x}.decoder") for x in ("depth", "segmentation")
        )
        early, late = STAGES[:-_EXCHANGE], STAGES[-_EXCHANGE:]
        of_depth, of_labels = (decoder(skips[-1], skips, early, keys) for decoder in (depth, labels))
        d, s = of_depth[_EXCHANGE], of_labels[_EXCHANGE]
        of_depth |= depth(d + Exchange(name="depth.exchange")(s), skips, late, keys)
        final = labels(s + Exchange(name="segmentation.exchange")(d), skips, late, keys)[0]
        head = partial(Conv, len(self.config.data.classes), kernel_init=TORCH_DEFAULT)
        return of_depth, [head(name="segmentation.logits")(final), head(name="segmentation.intermediate")(s)]

    def _motions(self, images: Array, neighbours: Array, norm: Norm) -> Array:
        pose, (previous, following) = _Pose(self.config, norm, name="pose"), jnp.unstack(neighbours, axis=1)
        if self.config.model.pose.frames == "all":
            return rigid_motion(pose(previous, images, following))
        back = rigid_motion(pose(previous, images)[:, 0], inverted=True)
        return jnp.stack([back, rigid_motion(pose(images, following)[:, 0])], 1)


def random_variables(config: ConfigDict, key: Array) -> Variables:
    images, weights = jnp.zeros((1, 32, 32, 3)), config.loss.weights
    variables = Networks(config).init(key, images, None, jnp.zeros((1, 2, 32, 32, 3)) if weights.mono else None)
    return {**variables, **({"fixed": {"imagenet": _encoder(config).init(key, images)}} if weights.feature else {})}


def infer(config: ConfigDict, variables: Variables, images: Array, neighbours: Array | None = None) -> Any:
    """`Networks` with its running statistics."""
    return Networks(config).apply(
        {name: variables[name] for name in ("params", "batch_stats")}, images, None, neighbours
    )


def imagenet_features(config: ConfigDict, variables: Variables, images: Array) -> Array:
    maps: Any = _encoder(config).apply(variables["fixed"]["imagenet"], _centred(config, images))
    return maps[-1]
