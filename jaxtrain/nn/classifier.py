"""Image classifiers, under the tensor names of timm and torchvision."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxtrain.config.code import load_function
from jaxtrain.nn.backbones.resnet import ResNet
from jaxtrain.nn.layers import Dropout, Linear, uniform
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
    """A backbone, the mean of its last map, and a linear layer."""

    backbone: str  # One of `BACKBONES`, or `file.py:function` that builds the like.
    outputs: int
    dtype: DTypeLike = jnp.float32
    dropout: float = 0.0
    axis: str | None = None  # The devices that BatchNorm takes its statistics over.

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> tuple[Array, Array]:
        """Normalised images (B, H, W, 3) -> logits (B, outputs) and the last hidden layer (B, C), in float32."""
        backbone = load_function("model.name", self.backbone, BACKBONES)(norm=partial(BatchNorm, False, self.axis))
        nn.share_scope(self, backbone)
        hidden = backbone(images.astype(self.dtype), keys)[-1].mean((1, 2), jnp.float32)
        head = Linear(self.outputs, uniform(hidden.shape[-1] ** -0.5), name=HEAD)
        return head(Dropout(self.dropout, name="dropout")(hidden, keys)), hidden
