"""The FreeYOLO network in all its sizes, and its initial weights."""

import math
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.errors import UsageError
from jaxtrain.nn.activations import silu
from jaxtrain.nn.backbones.pyramid import pyramid
from jaxtrain.nn.backbones.registry import WeightsLayout, find_backbone
from jaxtrain.nn.backbones.shufflenet_v2 import ShuffleNetV2
from jaxtrain.nn.conv import matmul
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.nn.layers import TORCH_DEFAULT
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.nn.resize import max_pool_2x2, upsample_2x
from jaxtrain.recipes.detect.blocks import Blocks, Conv, concat_channels, linear_sppf
from jaxtrain.recipes.detect.boxes import STRIDES
from jaxtrain.trees import Variables
from jaxtrain.weights.backbones import pretrained_backbone

_PRIOR_BIAS = nn.initializers.constant(-math.log(99))  # Makes every initial probability about 0.01.
_OWN_BACKBONE_ADVICE = (
    "For weights from the hub, name their backbone too, as the preset detect:resnet18 does with model.backbone. The "
    "ImageNet weights of FreeYOLO's own backbones are at https://github.com/yjh0410/image_classification_pytorch/"
    "releases, and those of nano's are torchvision's shufflenet_v2_x1_0."
)


class _Architecture(NamedTuple):
    stem_width: int  # The unit of an ELAN backbone's widths, or 0 for ShuffleNetV2.
    fpn_width: int  # The channels of the feature pyramid's finest level.
    head_width: int
    elan_depth: int  # The convolutions in a branch of the backbone's ELAN blocks.

    @property
    def uses_shufflenet(self) -> bool:
        return self.stem_width == 0

    @property
    def is_large(self) -> bool:
        """Whether the network follows YOLOv7 rather than YOLOv7-tiny."""
        return self.elan_depth > 1


SIZES = {
    "pico": _Architecture(16, 32, 32, 1),  # The original lacks this size, which is tiny at half the width.
    "nano": _Architecture(0, 64, 64, 1),
    "tiny": _Architecture(32, 64, 64, 1),
    "large": _Architecture(32, 128, 256, 2),
    "huge": _Architecture(40, 160, 320, 3),
}


class Outputs(NamedTuple):
    """The network's float32 predictions for each of the M anchors."""

    offsets: Array  # (B, M, 4): the centre's offset and the logarithms of the width and height, in strides.
    objectness: Array  # (B, M, 1): logits.
    classes: Array  # (B, M, K): logits.


class FreeYolo(nn.Module):
    """An anchor-free detector: a backbone, a pooling neck, a PAFPN and a decoupled head for each of three levels."""

    size: str  # A key of `SIZES`.
    class_count: int
    precision: str = "fp32"
    backbone: str = ""  # A name for `find_backbone`, in place of the size's own backbone.
    axis: str | None = None  # The device axis of synchronised BatchNorm.

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> Outputs:
        """Detects objects in RGB images (B, H, W, 3) from 0 to 255, whose sides are multiples of 32."""
        architecture = SIZES[self.size]
        norm = partial(BatchNorm, frozen=False, axis=self.axis, epsilon=1e-3, momentum=0.03)
        activation = silu if architecture.is_large else partial(nn.leaky_relu, negative_slope=0.1)
        blocks = Blocks(norm, activation, separable=architecture.uses_shufflenet)

        dtype = compute_dtype(self.precision)
        bgr = images[..., ::-1].astype(dtype)  # The original's networks take BGR.
        if self.backbone:
            c3, c4, c5 = self._shared_backbone(imagenet_normalise(images).astype(dtype), keys)
            c5 = blocks.spp_csp(
                "neck", blocks.conv("neck.narrow", c5, 8 * architecture.fpn_width), 4 * architecture.fpn_width
            )
        elif architecture.uses_shufflenet:
            c3, c4, c5 = ShuffleNetV2(norm, name="backbone")(bgr)
            c5 = linear_sppf("neck", c5, c5.shape[-1] // 2)
        else:
            backbone = _large_backbone if architecture.is_large else _tiny_backbone
            c3, c4, c5 = backbone(blocks, bgr, architecture)
            c5 = blocks.spp_csp("neck", c5, c5.shape[-1] // 2)
        maps = _path_aggregation_fpn(blocks, c3, c4, c5, architecture)
        levels = [self._head(blocks, level, x, architecture.head_width) for level, x in enumerate(maps)]
        return Outputs(*(jnp.concatenate(parts, axis=1) for parts in zip(*levels, strict=True)))

    def _shared_backbone(self, images: Array, keys: Array | None) -> list[Array]:
        norm = partial(BatchNorm, False, self.axis)
        module = find_backbone("model.backbone", self.backbone).dense_module(STRIDES[-1], norm, name="backbone")
        return pyramid(module, images, STRIDES, keys)

    def _head(self, blocks: Blocks, level: int, x: Array, width: int) -> Outputs:
        x = blocks.conv(f"fpn.head_conv_{level + 1}", x, 2 * x.shape[-1], size=3)
        x = blocks.conv(f"fpn.out_layers.{level}", x, width)
        class_features = blocks.conv_stack(f"non_shared_heads.{level}.cls_feats", x, width, depth=2)
        box_features = blocks.conv_stack(f"non_shared_heads.{level}.reg_feats", x, width, depth=2)
        offsets = Conv(4, name=f"reg_preds.{level}")(box_features)
        objectness = self._logits(f"obj_preds.{level}", box_features, 1)
        classes = self._logits(f"cls_preds.{level}", class_features, self.class_count)
        return Outputs(_per_anchor(offsets), _per_anchor(objectness), _per_anchor(classes))

    def _logits(self, name: str, x: Array, count: int) -> Array:
        """Applies a 1x1 convolution whose bias stays in float32 under mixed precision."""
        kernel = self.param(f"{name}.kernel", TORCH_DEFAULT, (1, 1, x.shape[-1], count))
        return matmul(x, kernel[0, 0].astype(x.dtype)) + self.param(f"{name}.bias", _PRIOR_BIAS, (count,))


def _per_anchor(maps: Array) -> Array:
    """Flattens maps (B, H, W, C) to float32 (B, H * W, C)."""
    return maps.reshape(len(maps), -1, maps.shape[-1]).astype(jnp.float32)


def _tiny_backbone(blocks: Blocks, images: Array, architecture: _Architecture) -> list[Array]:
    """Returns ELANNet-Tiny's feature maps at strides 8, 16 and 32."""
    stem_width = architecture.stem_width
    x = blocks.conv("backbone.layer_1", images, stem_width, size=3, stride=2)
    x = blocks.conv("backbone.layer_2.0", x, 2 * stem_width, size=3, stride=2)
    maps = []
    for layer, factor in ((2, 2), (3, 4), (4, 8), (5, 16)):
        if layer > 2:
            x = max_pool_2x2(x)
        x = blocks.backbone_elan(f"backbone.layer_{layer}.1", x, factor * stem_width, x.shape[-1] // 2, depth=1)
        maps.append(x)
    return maps[1:]


def _large_backbone(blocks: Blocks, images: Array, architecture: _Architecture) -> list[Array]:
    """Returns ELANNet's feature maps at strides 8, 16 and 32."""
    stem_width = architecture.stem_width
    x = blocks.conv("backbone.layer_1.0", images, stem_width, size=3)
    x = blocks.conv("backbone.layer_1.1", x, 2 * stem_width, size=3, stride=2)
    x = blocks.conv("backbone.layer_1.2", x, 2 * stem_width, size=3)
    x = blocks.conv("backbone.layer_2.0", x, 4 * stem_width, size=3, stride=2)
    maps = []
    for layer, factor in ((2, 8), (3, 16), (4, 32), (5, 32)):
        if layer > 2:
            x = blocks.downsample(f"backbone.layer_{layer}.0", x, x.shape[-1] // 2)
        width = factor * stem_width
        x = blocks.backbone_elan(f"backbone.layer_{layer}.1", x, width, width // 4, architecture.elan_depth)
        maps.append(x)
    return maps[1:]


def _path_aggregation_fpn(blocks: Blocks, c3: Array, c4: Array, c5: Array, architecture: _Architecture) -> list[Array]:
    """Fuses the maps at strides 8, 16 and 32 top-down and then bottom-up, and returns maps at the same strides."""
    width = architecture.fpn_width
    stages, depth = (4, architecture.elan_depth - 1) if architecture.is_large else (2, 1)

    def fuse(name: str, first: Array, second: Array, features: int) -> Array:
        return blocks.fpn_elan(name, concat_channels(first, second), features, stages, depth)

    def downsample(name: str, x: Array) -> Array:
        if architecture.is_large:
            return blocks.downsample(name, x, x.shape[-1])
        if blocks.separable:
            return blocks.conv(f"{name}.1", max_pool_2x2(x), 2 * x.shape[-1])
        return blocks.conv(name, x, 2 * x.shape[-1], size=3, stride=2)

    upsampled = upsample_2x(blocks.conv("fpn.cv1", c5, 2 * width))
    top_down = fuse("fpn.head_elan_1", upsampled, blocks.conv("fpn.cv2", c4, 2 * width), 2 * width)
    upsampled = upsample_2x(blocks.conv("fpn.cv3", top_down, width))
    p3 = fuse("fpn.head_elan_2", upsampled, blocks.conv("fpn.cv4", c3, width), width)
    p4 = fuse("fpn.head_elan_3", downsample("fpn.mp1", p3), top_down, 2 * width)
    p5 = fuse("fpn.head_elan_4", downsample("fpn.mp2", p4), c5, 4 * width)
    return [p3, p4, p5]


def make_model(config: ConfigDict) -> FreeYolo:
    class_count = max(len(config.data.classes), 1)  # The list is empty until the data has been opened.
    return FreeYolo(config.model.name, class_count, config.precision, config.model.backbone)


def init_variables(model: FreeYolo, key: Array) -> Variables:
    return dict(model.init(key, jnp.zeros((1, 32, 32, 3))))


def load_pretrained_backbone(model: FreeYolo, source: str, shapes: Variables) -> Variables:
    """Returns the backbone's variables from the weights of an ImageNet classifier or of a whole detector."""
    if model.backbone:
        return pretrained_backbone(find_backbone("model.backbone", model.backbone).weights, "backbone", source, shapes)
    try:
        return pretrained_backbone(WeightsLayout(unused=("*",)), "backbone", source, shapes)
    except UsageError as error:
        raise UsageError(f"{error} {_OWN_BACKBONE_ADVICE}") from error
