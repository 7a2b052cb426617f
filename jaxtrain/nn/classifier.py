"""Image classifiers, under the tensor names of timm and torchvision."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxtrain.config.code import load_function
from jaxtrain.nn.backbones.resnet import ResNet
from jaxtrain.nn.layers import Dropout, Linear, exact_products, uniform
from jaxtrain.nn.norms import BatchNorm

BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "resnet10": partial(ResNet, (1, 1, 1, 1)),
    "resnet18": partial(ResNet, (2, 2, 2, 2)),
    "resnet34": partial(ResNet, (3, 4, 6, 3)),
    "resnet50": partial(ResNet, (3, 4, 6, 3), bottleneck=True),
    "resnet101": partial(ResNet, (3, 4, 23, 3), bottleneck=True),
    "resnet20": partial(ResNet, (3, 3, 3), width=16, small_stem=True),
    "resnet8": partial(ResNet, (1, 1, 1), width=16, small_stem=True),
}
HEAD = "fc"


class Classifier(nn.Module):
    """A backbone, followed by global average pooling and a linear head."""

    backbone: str  # A key of `BACKBONES`, or a `file.py:function` that takes `norm` and returns such a module.
    outputs: int
    dtype: DTypeLike = jnp.float32
    dropout: float = 0.0
    axis: str | None = None  # The device axis over which BatchNorm is synchronised.

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> tuple[Array, Array]:
        """Returns float32 logits (B, outputs) and pooled features (B, C), from normalised images (B, H, W, 3)."""
        make_backbone = load_function("model.name", self.backbone, BACKBONES)
        backbone = make_backbone(norm=partial(BatchNorm, False, self.axis))
        nn.share_scope(self, backbone)  # The backbone's tensors have no prefix in timm and torchvision.
        feature_maps = backbone(images.astype(self.dtype), keys)
        features = feature_maps[-1].mean((1, 2), jnp.float32)
        head = Linear(self.outputs, uniform(features.shape[-1] ** -0.5), name=HEAD)
        with exact_products():
            logits = head(Dropout(self.dropout, name="dropout")(features, keys))
        return logits, features
