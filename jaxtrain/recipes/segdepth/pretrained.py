"""Where each group's first weights come from."""

from functools import partial

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.errors import UsageError
from jaxtrain.paths import as_path
from jaxtrain.recipes.segdepth.model import random_variables
from jaxtrain.trees import Tensors, Variables, named_leaves
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import from_torch, refuse_extra_tensors, to_torch, torch_name


def _taken(shapes: Variables, prefix: str, tensors: Tensors, origin: str) -> Variables:
    """All variables whose tensors' names start so, by dotted name."""
    wanted = {name: leaf for name, leaf in named_leaves(shapes).items() if torch_name(name).startswith(prefix)}
    if not wanted:
        raise UsageError(f"This model has no {prefix.rstrip('.')} to take from {origin}. Pass it as --weights.")
    refuse_extra_tensors(wanted, {x: tensors[x] for x in tensors if x.startswith(prefix) and ".fc." not in x}, origin)
    return from_torch(wanted, tensors, origin)


def _hub(config: ConfigDict, key: str) -> Tensors:
    return read_pretrained(config[key], key, f"Download its model.safetensors yourself and pass --config.{key}=FILE.")


def _imagenet(config: ConfigDict, shapes: Variables) -> Variables:
    """The frozen encoder of the feature distance."""
    origin = f"model.pretrained={config.model.pretrained}"
    return {"fixed": {"imagenet": from_torch(shapes["fixed"]["imagenet"], _hub(config, "model.pretrained"), origin)}}


def pretrained_variables(config: ConfigDict, shapes: Variables) -> Variables:
    given, model = _imagenet(config, shapes) if "fixed" in shapes else {}, config.model
    if model.pretrained and not model.load.encoder:
        tensors = {f"encoder.{name}": x for name, x in _hub(config, "model.pretrained").items()}
        given |= _taken(shapes, "encoder.", tensors, f"model.pretrained={model.pretrained}")
    if model.pose.pretrained and "pose" in shapes["params"] and not model.load.pose:
        tensors, frames = _hub(config, "model.pose.pretrained"), 3 if model.pose.frames == "all" else 2
        tensors["conv1.weight"] = np.tile(tensors["conv1.weight"], (1, frames, 1, 1)) / frames
        tensors = {f"pose.encoder.{name}": x for name, x in tensors.items()}
        given |= _taken(shapes, "pose.encoder.", tensors, f"model.pose.pretrained={model.pose.pretrained}")
    for group, source in model.load.items():
        given |= _taken(shapes, f"{group}.", *Weights(as_path(source)).read()) if source else {}
    return given


def adapt_tensors(config: ConfigDict, tensors: Tensors) -> Tensors:
    """A stage takes the groups that it has from the one before, and lets the others go."""
    shapes, model = jax.eval_shape(partial(random_variables, config), jax.random.key(0)), config.model
    groups = {torch_name(name).partition(".")[0] for name in named_leaves(shapes)}
    present = {name.partition(".")[0] for name in tensors}
    if model.from_depth and "segmentation" in groups - present:
        decoder = {name: x for name, x in tensors.items() if name.startswith("depth.decoder.")}
        tensors = tensors | {name.replace("depth", "segmentation", 1): x for name, x in decoder.items()}
    if "imagenet" in groups - present:
        tensors = tensors | to_torch(_imagenet(config, shapes))
    unused = {"depth", "segmentation", "pose", "imagenet"} - groups
    return {name: x for name, x in tensors.items() if name.partition(".")[0] not in unused}
