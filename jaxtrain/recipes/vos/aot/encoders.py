"""The encoders that AOT and DeAOT can use, and the loading of their ImageNet-pretrained weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.backbones import mobilenet_v2, swin
from jaxtrain.nn.backbones.dinov2 import DINOv2Pyramid
from jaxtrain.nn.backbones.mobilenet_v3 import MobileNetV3
from jaxtrain.nn.backbones.resnet import ResNeSt, ResNet
from jaxtrain.trees import Tensors, leaves_under
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch


class Encoder(NamedTuple):
    # It takes `norm` and `name`, and returns a backbone: a module from normalised images (B, H, W, 3) and their dropout
    # keys (B,) or None, to a list of maps. The first three have strides 4, 8 and 16. The last one is the input of the
    # propagation blocks and must have stride 16 too, so a classifier's stage at stride 32 is dropped or dilated.
    build: Callable[..., nn.Module]
    rename: Callable[[Tensors], Tensors] = dict  # It maps the names in a pretrained checkpoint to the backbone's.
    needs_whole_cells: bool = False  # Whether the input's sides must be multiples of 16.
    pretrained_part: str = ""  # The submodule that pretrained weights fill, if not the whole backbone.


def _dinov2(depth: int) -> Encoder:
    return Encoder(
        lambda norm, name: DINOv2Pyramid(depth=depth, name=name), needs_whole_cells=True, pretrained_part="vit"
    )


ENCODERS = {
    "mobilenetv2": Encoder(mobilenet_v2.MobileNetV2, mobilenet_v2.with_torchvision_names),
    "mobilenetv3": Encoder(MobileNetV3),
    "resnet8": Encoder(partial(ResNet, (1, 1, 1), width=16)),
    "resnet18": Encoder(partial(ResNet, (2, 2, 2))),
    "resnet50": Encoder(partial(ResNet, (3, 4, 6), bottleneck=True)),
    "resnet101": Encoder(partial(ResNet, (3, 4, 23), bottleneck=True)),
    "resnest50": Encoder(partial(ResNeSt, (3, 4, 6), stem_width=32)),
    "resnest101": Encoder(partial(ResNeSt, (3, 4, 23), stem_width=64)),
    "swin_base": Encoder(lambda norm, name: swin.Swin(name=name), swin.with_original_names, needs_whole_cells=True),
    "dinov2_small": _dinov2(depth=12),
    "dinov2_small8": _dinov2(depth=8),  # The eighth layer tells similar objects apart better than the last.
}
# A Swin classifier's checkpoint may lack these tensors, which then get these values.
_DEFAULT_TENSORS = {"norm?.weight": 1, "norm?.bias": 0, "*.relative_position_index": swin.RELATIVE_POSITION_INDEX}


def find_encoder(config: ConfigDict) -> Encoder:
    """Returns the encoder that `model.encoder` names. A user's is a function from the config to a backbone."""
    name = config.model.encoder
    if ":" not in name:
        require_choice("model.encoder", name, ENCODERS)
        return ENCODERS[name]
    build = own_module("model.encoder", config)
    return Encoder(lambda norm, name: build(name))


def own_module(key: str, config: ConfigDict) -> Callable[[str], nn.Module]:
    """Returns a function that builds the user's module under a given name, inside the module that is being set up."""
    function = load_function(key, config[key])

    def build(name: str) -> nn.Module:
        module = function(config)
        if not isinstance(module, nn.Module):
            raise UsageError(f"{key}={config[key]} must return a flax.linen.Module, not {module!r:.80}.")
        return module.clone(parent=module.parent, name=name)

    return build


def pretrained_variables(template: Any, encoder: Encoder, source: str) -> dict[str, Any]:
    """Returns the encoder's pretrained variables, by their dotted names in the segmenter's."""
    prefix = ".".join(filter(None, ("encoder", encoder.pretrained_part)))
    shapes: dict[str, Any] = {}
    for collection in template:
        shapes |= leaves_under(template, f"{collection}.{prefix}")
    full_names = {name.replace(f".{prefix}", "", 1): name for name in shapes}
    tensors = encoder.rename(read_pretrained(source))
    part = {name: shapes[full_name] for name, full_name in full_names.items()}
    loaded = from_torch(part, tensors, f"model.pretrained={source}", _DEFAULT_TENSORS)
    return {full_names[name]: value for name, value in loaded.items()}
