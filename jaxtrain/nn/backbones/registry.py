"""The backbones that the vision recipes share.

A backbone is a Flax module from ImageNet-normalised images (B, H, W, 3) and their dropout keys (B,) or None, to a list
of feature maps (B, h, w, C), from fine to coarse. If its input's sides must be multiples of a number, it has that as
the attribute `multiple`. Its tensors have the names of its pretrained weights.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.backbones import hiera, mobilenet_v2, swin
from jaxtrain.nn.backbones.dinov2 import DINOv2Pyramid
from jaxtrain.nn.backbones.dla import Dla
from jaxtrain.nn.backbones.mobilenet_v3 import MobileNetV3
from jaxtrain.nn.backbones.resnet import ResNeSt, ResNet
from jaxtrain.nn.backbones.shufflenet_v2 import ShuffleNetV2
from jaxtrain.nn.norms import BatchNorm, Norm
from jaxtrain.trees import Tensors


@dataclass(frozen=True, eq=False)
class WeightsLayout:
    """How a file of pretrained weights relates to a backbone's variables.

    Attributes:
      rename: maps the file's names to the module's.
      part: the submodule that the file fills, if not the whole backbone.
      unused: the file's tensors (globs) that may be left over. Any other suggests a larger model.
      defaults: the tensors (globs) that the file may lack, with the value that each then gets.
      optional: the tensors (globs) that the file may lack, and that then start at random.
    """

    rename: Callable[[Tensors], Tensors] = dict
    part: str = ""
    unused: tuple[str, ...] = ("fc.*", "classifier.*", "head.*")
    defaults: Mapping[str, Any] = field(default_factory=dict)
    optional: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Backbone:
    """How to build a backbone, and how to read its pretrained weights.

    Attributes:
      build: takes `norm`, `name` and the options below, and returns the module as its authors classify with it.
      weights: the layout of its pretrained weights.
      dense: the options for a recipe that reads maps at several strides.
      to_stride_16: further options, with which the last map has stride 16 and not 32.
    """

    build: Callable[..., nn.Module]
    weights: WeightsLayout = field(default_factory=WeightsLayout)
    dense: Mapping[str, Any] = field(default_factory=dict)
    to_stride_16: Mapping[str, Any] = field(default_factory=dict)

    def dense_module(self, last_stride: int, norm: Norm = BatchNorm, name: str | None = None) -> nn.Module:
        """Builds the module for `pyramid`, without the layers that only maps beyond `last_stride` would need."""
        return self.build(norm=norm, name=name, **self.dense, **(self.to_stride_16 if last_stride <= 16 else {}))


def _without_norm(module: Callable[..., nn.Module], *arguments: Any, **defaults: Any) -> Callable[..., nn.Module]:
    """Transformers have no BatchNorm to choose."""
    return lambda norm=None, **options: module(*arguments, **defaults | options)


def _resnet(depths: tuple[int, ...], network: Callable[..., nn.Module] = ResNet, **options: Any) -> Backbone:
    build = partial(network, depths=depths, **options)
    return Backbone(build, WeightsLayout(unused=("fc.*", "layer4.*")), to_stride_16={"depths": depths[:3]})


def _cifar_resnet(depth: int) -> Backbone:
    """Its strides are 1, 2 and 4 in a classifier. For dense maps it gets the stem of the other ResNets."""
    return Backbone(partial(ResNet, (depth,) * 3, width=16, small_stem=True), dense={"small_stem": False})


def _dinov2(width: int, depth: int) -> Backbone:
    unused = ("embeddings.mask_token", *(f"encoder.layer.{index}.*" for index in range(depth, 12)))
    build = _without_norm(DINOv2Pyramid, width, depth)
    return Backbone(build, WeightsLayout(part="vit", unused=unused), dense={"with_stem": True})


def _hiera(size: str) -> Backbone:
    build = _without_norm(hiera.Hiera, hiera.SIZES[size])
    *_, first_of_last_stage, block_count = accumulate(hiera.SIZES[size].depths)
    last_stage = [f"blocks.{index}.*" for index in range(first_of_last_stage, block_count)]
    unused = ("[!b]*", *last_stage)  # The rest of SAM 2 may be left over, but no block of a deeper encoder.
    return Backbone(build, WeightsLayout(hiera.from_sam2, unused=unused), to_stride_16={"stages": 3})


BACKBONES = {
    "resnet8": _cifar_resnet(1),
    "resnet20": _cifar_resnet(3),
    "resnet10": _resnet((1, 1, 1, 1)),
    "resnet18": _resnet((2, 2, 2, 2)),
    "resnet34": _resnet((3, 4, 6, 3)),
    "resnet50": _resnet((3, 4, 6, 3), bottleneck=True),
    "resnet101": _resnet((3, 4, 23, 3), bottleneck=True),
    "resnest50": _resnet((3, 4, 6, 3), ResNeSt, stem_width=32),
    "resnest101": _resnet((3, 4, 23, 3), ResNeSt, stem_width=64),
    "mobilenetv2": Backbone(
        mobilenet_v2.MobileNetV2, WeightsLayout(mobilenet_v2.with_torchvision_names), to_stride_16={"dilated": True}
    ),
    "mobilenetv3": Backbone(MobileNetV3, to_stride_16={"dilated": True}),
    "shufflenetv2": Backbone(
        ShuffleNetV2, WeightsLayout(unused=("fc.*", "conv5.*", "stage4.*")), to_stride_16={"stages": 2}
    ),
    "dla34": Backbone(
        Dla,
        WeightsLayout(unused=("fc.*", "level5.*"), optional=("level[34].project.*",)),
        to_stride_16={"widths": Dla.widths[:-1], "depths": Dla.depths[:-1]},
    ),
    "swin_base": Backbone(
        _without_norm(swin.Swin),
        WeightsLayout(
            swin.with_original_names,
            unused=("*",),
            defaults={"norm?.weight": 1, "norm?.bias": 0, "*.relative_position_index": swin.RELATIVE_POSITION_INDEX},
        ),
        to_stride_16={"depths": swin.Swin.depths[:3]},
    ),
    "dinov2_small": _dinov2(384, depth=12),
    "dinov2_small8": _dinov2(384, depth=8),  # The eighth layer tells similar objects apart better than the last.
    "dinov2_base": _dinov2(768, depth=12),
    **{f"hiera_{size}": _hiera(size) for size in hiera.SIZES},
}


def find_backbone(key: str, name: str, config: ConfigDict | None = None) -> Backbone:
    """Returns the backbone that the setting `key` names: a registered one, or a user's `file.py:function`.

    That function takes `norm`. Where the caller passes the `config`, it may take that instead.
    """
    if ":" not in name:
        require_choice(key, name, BACKBONES)
        return BACKBONES[name]
    function = load_function(key, name)
    takes_config = config is not None and "norm" not in inspect.signature(function).parameters

    def build(norm: Norm = BatchNorm, name: str | None = None) -> nn.Module:
        return named_module(key, function(config) if takes_config else function(norm=norm), name)

    return Backbone(build)


def named_module(key: str, module: Any, name: str | None) -> nn.Module:
    """Gives a name to what the function in the setting `key` has returned, inside the module that is being set up."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"The function in {key} must return a flax.linen.Module, not {module!r:.80}.")
    return module.clone(parent=module.parent, name=name) if name else module
