"""FreeYOLO in its four sizes, and where its first weights come from."""

import math
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import silu
from jaxtrain.nn.backbones.shufflenet_v2 import ShuffleNetV2
from jaxtrain.nn.conv import matmul
from jaxtrain.nn.layers import TORCH_DEFAULT
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.nn.resize import doubled, max_halved
from jaxtrain.recipes.detect.blocks import Blocks, Conv, joined, linear_sppf
from jaxtrain.trees import Variables, named_leaves
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch

_RARE = nn.initializers.constant(-math.log(99))  # At first, one anchor in a hundred is taken for an object.


class _Size(NamedTuple):
    stem: int  # The first convolution's channels, of which the ELAN backbones' are multiples.
    pyramid: int
    head: int
    depth: int  # Convolutions in a branch of the backbone. Above 1, it is one of the large networks.


SIZES = {
    "pico": _Size(16, 32, 32, 1),  # Ours: tiny at half the width.
    "nano": _Size(0, 64, 64, 1),
    "tiny": _Size(32, 64, 64, 1),
    "large": _Size(32, 128, 256, 2),
    "huge": _Size(40, 160, 320, 3),
}


class Outputs(NamedTuple):
    """Float32, for each of the M anchors."""

    offsets: Array  # (B, M, 4): of the centre, and the logarithms of the size, in strides.
    objectness: Array  # (B, M, 1), logits.
    classes: Array  # (B, M, K), logits.


class FreeYolo(nn.Module):
    size: str
    classes: int
    dtype: DTypeLike = jnp.float32
    axis: str | None = None  # The devices that BatchNorm takes its statistics over.

    @nn.compact
    def __call__(self, images: Array) -> Outputs:
        """RGB from 0 to 255 (B, H, W, 3), with sides that are multiples of 32."""
        size, x = SIZES[self.size], images[..., ::-1].astype(self.dtype)  # The published weights take BGR.
        norm = partial(BatchNorm, False, self.axis, epsilon=1e-3, momentum=0.03)
        blocks = Blocks(norm, silu if size.depth > 1 else partial(nn.leaky_relu, negative_slope=0.1), not size.stem)
        if size.stem:
            *maps, x = (_large_backbone if size.depth > 1 else _tiny_backbone)(blocks, x, size)
            maps.append(blocks.spp_csp("neck", x, x.shape[-1] // 2))
        else:
            *maps, x = ShuffleNetV2(norm, name="backbone")(x)
            maps.append(linear_sppf("neck", x, x.shape[-1] // 2))
        levels = [self._head(blocks, level, x, size.head) for level, x in enumerate(_pyramid(blocks, maps, size))]
        return Outputs(*(jnp.concatenate(parts, axis=1) for parts in zip(*levels, strict=True)))

    def _head(self, blocks: Blocks, level: int, x: Array, width: int) -> list[Array]:
        x = blocks.conv(f"fpn.head_conv_{level + 1}", x, 2 * x.shape[-1], 3)
        x = blocks.conv(f"fpn.out_layers.{level}", x, width)
        what, where = (blocks.chain(f"non_shared_heads.{level}.{name}_feats", x, width, 2) for name in ("cls", "reg"))
        outputs = (
            Conv(4, name=f"reg_preds.{level}")(where),
            self._logits(f"obj_preds.{level}", where, 1),
            self._logits(f"cls_preds.{level}", what, self.classes),
        )
        return [y.reshape(len(y), -1, y.shape[-1]).astype(jnp.float32) for y in outputs]

    def _logits(self, name: str, x: Array, count: int) -> Array:
        kernel = self.param(f"{name}.kernel", TORCH_DEFAULT, (1, 1, x.shape[-1], count))
        return matmul(x, kernel[0, 0].astype(x.dtype)) + self.param(f"{name}.bias", _RARE, (count,))


def _tiny_backbone(blocks: Blocks, x: Array, size: _Size) -> list[Array]:
    x, maps = blocks.conv("backbone.layer_1", x, size.stem, 3, 2), []
    for layer in range(2, 6):
        x = blocks.conv("backbone.layer_2.0", x, 2 * size.stem, 3, 2) if layer == 2 else max_halved(x)
        x = blocks.backbone_elan(f"backbone.layer_{layer}.1", x, size.stem * 2 ** (layer - 1), x.shape[-1] // 2, 1)
        maps.append(x)
    return maps[1:]


def _large_backbone(blocks: Blocks, x: Array, size: _Size) -> list[Array]:
    for name, factor, stride in (("1.0", 1, 1), ("1.1", 2, 2), ("1.2", 2, 1), ("2.0", 4, 2)):
        x = blocks.conv(f"backbone.layer_{name}", x, factor * size.stem, 3, stride)
    maps = []
    for layer, factor in enumerate((8, 16, 32, 32), 2):
        x = x if layer == 2 else blocks.down(f"backbone.layer_{layer}.0", x, x.shape[-1] // 2)
        x = blocks.backbone_elan(
            f"backbone.layer_{layer}.1", x, factor * size.stem, factor * size.stem // 4, size.depth
        )
        maps.append(x)
    return maps[1:]


def _pyramid(blocks: Blocks, maps: list[Array], size: _Size) -> list[Array]:
    """Down from the coarsest map to the finest, and up again."""
    (fine, middle, coarse), width = maps, size.pyramid

    def elan(number: int, features: int, *inputs: Array) -> Array:
        stages, depth = (4, size.depth - 1) if size.depth > 1 else (2, 1)
        return blocks.pyramid_elan(f"fpn.head_elan_{number}", joined(*inputs), features, stages, depth)

    def halved(name: str, x: Array) -> Array:
        if size.depth > 1:
            return blocks.down(name, x, x.shape[-1])
        if blocks.separable:
            return blocks.conv(f"{name}.1", max_halved(x), 2 * x.shape[-1])
        return blocks.conv(name, x, 2 * x.shape[-1], 3, 2)

    top = elan(
        1, 2 * width, doubled(blocks.conv("fpn.cv1", coarse, 2 * width)), blocks.conv("fpn.cv2", middle, 2 * width)
    )
    fine = elan(2, width, doubled(blocks.conv("fpn.cv3", top, width)), blocks.conv("fpn.cv4", fine, width))
    middle = elan(3, 2 * width, halved("fpn.mp1", fine), top)
    return [fine, middle, elan(4, 4 * width, halved("fpn.mp2", middle), coarse)]


def make_model(config: ConfigDict, axis: str | None = None) -> FreeYolo:
    return FreeYolo(config.model.name, max(len(config.data.classes), 1), compute_dtype(config.precision), axis)


def random_variables(config: ConfigDict, key: Array) -> Variables:
    return dict(make_model(config).init(key, jnp.zeros((1, 32, 32, 3))))


def pretrained_backbone(source: str, shapes: Variables) -> Variables:
    """From an ImageNet classifier's file, or from a whole detector's."""
    if not source:
        return {}
    tensors = {f"backbone.{name.removeprefix('backbone.')}": x for name, x in read_pretrained(source).items()}
    backbone = {name: leaf for name, leaf in named_leaves(shapes).items() if ".backbone." in name}
    return from_torch(backbone, tensors, f"model.pretrained={source}")
