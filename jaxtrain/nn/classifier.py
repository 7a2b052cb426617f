"""Image classifiers, under the tensor names of timm and torchvision."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxtrain.nn.backbones.pyramid import feature_maps
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.nn.layers import Dropout, Linear, exact_products, uniform
from jaxtrain.nn.norms import BatchNorm, RunningNorm

HEAD = "fc"


class Classifier(nn.Module):
    """A backbone, followed by global average pooling and a linear head."""

    backbone: str  # A name for `find_backbone`.
    outputs: int
    dtype: DTypeLike = jnp.float32
    dropout: float = 0.0
    axis: str | None = None  # The device axis over which BatchNorm is synchronised.
    probe: bool = False  # Whether the backbone is in evaluation mode in training too.

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> tuple[Array, Array]:
        """Returns float32 logits (B, outputs) and pooled features (B, C), from normalised images (B, H, W, 3)."""
        norm = partial(RunningNorm if self.probe else BatchNorm, False, self.axis)
        backbone = find_backbone("model.name", self.backbone).build(norm=norm)
        nn.share_scope(self, backbone)  # The backbone's tensors have no prefix in timm and torchvision.
        maps = feature_maps(backbone, images.astype(self.dtype), None if self.probe else keys)
        features = maps[-1].mean((1, 2), jnp.float32)
        head = Linear(self.outputs, uniform(features.shape[-1] ** -0.5), name=HEAD)
        with exact_products():
            logits = head(Dropout(self.dropout, name="dropout")(features, keys))
        return logits, features
