"""The backbones that a segmenter can use, and their ImageNet weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn

from jaxtrain.nn import weights
from jaxtrain.nn.backbones.mobilenet import MobileNetV2, with_torchvision_names
from jaxtrain.nn.backbones.resnet import ResNet


class Encoder(NamedTuple):
    build: Callable[..., nn.Module]  # Gives maps at strides 4, 8 and 16, then perhaps another top map.
    rename: Callable[[weights.Tensors], weights.Tensors] = dict


ENCODERS = {
    "mobilenetv2": Encoder(MobileNetV2, with_torchvision_names),
    "resnet8": Encoder(partial(ResNet, (1, 1, 1), width=16)),
    "resnet18": Encoder(partial(ResNet, (2, 2, 2))),
    "resnet50": Encoder(partial(ResNet, (3, 4, 6), bottleneck=True)),
}


def pretrained_variables(template: Any, encoder: str, source: str) -> dict[str, Any]:
    """The `encoder` part of a segmenter's variables, from an ImageNet classifier, whose other layers are dropped."""
    part = {collection: tree["encoder"] for collection, tree in template.items()}
    tensors = ENCODERS[encoder].rename(weights.read_pretrained(source))
    loaded = weights.from_torch(part, tensors, f"model.pretrained={source}")
    return {collection: {"encoder": tree} for collection, tree in loaded.items()}
