"""Loads pretrained weights for the backbone and the frozen encoder, and adapts an earlier stage's weights."""

from functools import partial

import jax
from ml_collections import ConfigDict

from jaxtrain.recipes.stabilise.model import ModelSettings, init_variables
from jaxtrain.trees import Tensors, Variables
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch, to_torch


def pretrained_variables(config: ConfigDict, shapes: Variables) -> Variables:
    """Returns the part of the variables that `model.pretrained` and `loss.encoder.pretrained` provide."""
    variables: Variables = {}
    if "fixed" in shapes:
        variables |= _load_encoder(config, shapes)
    if config.model.pretrained:
        variables |= _load_backbone(config.model.pretrained, shapes)
    return variables


def adapt_tensors(config: ConfigDict, tensors: Tensors) -> Tensors:
    """Lets a stage start from one with other frozen networks: drops the unused ones, and loads a missing encoder."""
    model = ModelSettings.from_config(config)
    if not config.flow.weights:
        tensors = _without_prefix(tensors, "flow.")
    if not model.has_encoder:
        return _without_prefix(tensors, "encoder.")
    if any(name.startswith("encoder.") for name in tensors):
        return tensors
    shapes = jax.eval_shape(partial(init_variables, model), jax.random.key(0))
    return tensors | to_torch(_load_encoder(config, shapes))


def _load_backbone(source: str, shapes: Variables) -> Variables:
    backbone_shapes = {collection: dict(shapes[collection]["backbone"]) for collection in ("params", "batch_stats")}
    del backbone_shapes["params"]["conv1"]  # StabNet's first convolution reads seven frames, and ImageNet's only one.
    backbone = from_torch(backbone_shapes, read_pretrained(source), f"model.pretrained={source}")
    return {collection: {"backbone": tree} for collection, tree in backbone.items()}


def _load_encoder(config: ConfigDict, shapes: Variables) -> Variables:
    key = "loss.encoder.pretrained"
    advice = f"Download its model.safetensors yourself and pass --config.{key}=FILE."
    tensors = read_pretrained(config[key], key, advice)
    return {"fixed": {"encoder": from_torch(shapes["fixed"]["encoder"], tensors, f"{key}={config[key]}")}}


def _without_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
