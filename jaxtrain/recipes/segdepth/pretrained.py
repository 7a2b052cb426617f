"""Loads each parameter group's initial weights, from ImageNet or from an earlier stage."""

from functools import partial

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.errors import UsageError
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.paths import as_path
from jaxtrain.recipes.segdepth.model import ModelSettings, init_variables
from jaxtrain.trees import Tensors, Variables, named_leaves
from jaxtrain.weights.backbones import backbone_variables
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import from_torch, refuse_extra_tensors, to_torch, torch_name

_OPTIONAL_GROUPS = {"depth", "segmentation", "pose", "imagenet"}


def pretrained_variables(config: ConfigDict, shapes: Variables) -> Variables:
    """Returns the part of the variables that the `pretrained` keys and `model.load` provide. The latter wins."""
    model = config.model
    variables: Variables = {}
    if "fixed" in shapes:
        variables |= _load_imagenet_encoder(config, shapes)
    if model.pretrained and not model.load.encoder:
        variables |= _load_encoder(config, shapes)
    if model.pose.pretrained and "pose" in shapes["params"] and not model.load.pose:
        variables |= _load_pose_encoder(config, shapes)
    for group, source in model.load.items():
        if source:
            tensors, origin = Weights(as_path(source)).read()
            variables |= _load_under_prefix(shapes, f"{group}.", tensors, origin)
    return variables


def adapt_tensors(config: ConfigDict, tensors: Tensors) -> Tensors:
    """Adapts an earlier stage's tensors to this stage: adds the groups that can be derived, and drops unused ones."""
    shapes = jax.eval_shape(partial(init_variables, ModelSettings.from_config(config)), jax.random.key(0))
    model_groups = {_group_of(torch_name(name)) for name in named_leaves(shapes)}
    missing_groups = model_groups - {_group_of(name) for name in tensors}
    if config.model.from_depth and "segmentation" in missing_groups:
        depth_decoder = {name: tensor for name, tensor in tensors.items() if name.startswith("depth.decoder.")}
        tensors = tensors | {name.replace("depth", "segmentation", 1): tensor for name, tensor in depth_decoder.items()}
    if "imagenet" in missing_groups:
        tensors = tensors | to_torch(_load_imagenet_encoder(config, shapes))
    unused_groups = _OPTIONAL_GROUPS - model_groups
    return {name: tensor for name, tensor in tensors.items() if _group_of(name) not in unused_groups}


def _group_of(tensor_name: str) -> str:
    return tensor_name.partition(".")[0]


def _read_pretrained(config: ConfigDict, key: str) -> tuple[Tensors, str]:
    """Returns the tensors that a config key names, and how messages should refer to them."""
    advice = f"Download its model.safetensors yourself and pass --config.{key}=FILE."
    return read_pretrained(config[key], key, advice), f"{key}={config[key]}"


def _load_imagenet_encoder(config: ConfigDict, shapes: Variables) -> Variables:
    """Loads the frozen encoder that the feature distance is measured to."""
    tensors, origin = _read_pretrained(config, "model.pretrained")
    layout = find_backbone("model.name", config.model.name).weights
    loaded = backbone_variables(layout, shapes["fixed"]["imagenet"], "", tensors, origin)
    return {f"fixed.imagenet.{name}": value for name, value in loaded.items()}


def _load_encoder(config: ConfigDict, shapes: Variables) -> Variables:
    tensors, origin = _read_pretrained(config, "model.pretrained")
    return backbone_variables(
        find_backbone("model.name", config.model.name).weights, shapes, "encoder", tensors, origin
    )


def _load_pose_encoder(config: ConfigDict, shapes: Variables) -> Variables:
    tensors, origin = _read_pretrained(config, "model.pose.pretrained")
    # The first convolution reads several stacked frames, so it is initialised to respond to their mean.
    frame_count = 3 if config.model.pose.frames == "all" else 2
    tensors["conv1.weight"] = np.tile(tensors["conv1.weight"], (1, frame_count, 1, 1)) / frame_count
    tensors = {f"pose.encoder.{name}": tensor for name, tensor in tensors.items()}
    return _load_under_prefix(shapes, "pose.encoder.", tensors, origin)


def _load_under_prefix(shapes: Variables, prefix: str, tensors: Tensors, origin: str) -> Variables:
    """Loads every variable whose tensor's name starts with the prefix, and returns them by dotted name."""
    wanted = {name: shape for name, shape in named_leaves(shapes).items() if torch_name(name).startswith(prefix)}
    if not wanted:
        raise UsageError(f"This model has no {prefix.rstrip('.')} to take from {origin}. Pass it as --weights.")
    # An ImageNet file's classifier, `fc`, is expected to be left over.
    offered = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix) and ".fc." not in name}
    refuse_extra_tensors(wanted, offered, origin)
    return from_torch(wanted, tensors, origin)
