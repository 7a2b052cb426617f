"""Builds the classifier, and its random or pretrained weights."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.config.settings import settings_from
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.nn.classifier import HEAD, Classifier
from jaxtrain.trees import Variables, named_leaves, with_leaves
from jaxtrain.weights.backbones import backbone_variables
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch, mismatched_variables

log = logging.getLogger(__name__)
_OTHER_HEADS = re.compile(r"^(classifier(\.1)?|head(\.fc)?)\.")  # What timm and torchvision also call the last layer.
INITIALISERS: dict[str, Any] = {
    "own": None,  # Each layer keeps its default initialiser.
    "xavier": initializers.variance_scaling(2, "fan_avg", "uniform"),
    "he": initializers.variance_scaling(2, "fan_in", "normal"),
    "lecun": initializers.variance_scaling(1, "fan_in", "normal"),
    "orthogonal": initializers.orthogonal(),
}


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` section, with the input size, the number of outputs and the precision."""

    name: str
    init: str
    dropout: float
    shared_bn: bool
    probe: bool
    train_outputs: tuple[str, ...]
    test_outputs: tuple[str, ...]
    image_size: int
    output_count: int
    precision: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        data = config.data
        output_count = 1 if data.kind == "binary" else max(len(data.classes), 1)
        return settings_from(
            cls, config.model, image_size=data.size, output_count=output_count, precision=config.precision
        )


def make_model(settings: ModelSettings, axis: str | None = None) -> Classifier:
    """Builds the classifier. With `shared_bn`, BatchNorm is synchronised over the devices of `axis`."""
    batch_norm_axis = axis if settings.shared_bn else None
    dtype = compute_dtype(settings.precision)
    return Classifier(settings.name, settings.output_count, dtype, settings.dropout, batch_norm_axis, settings.probe)


def transform_outputs(outputs: Array, function_names: Sequence[str], config_key: str) -> Array:
    """Passes the outputs (B, K) through each of the user's functions. `config_key` is for error messages."""
    for name in function_names:
        outputs = load_function(config_key, name)(outputs)
    return outputs


def random_variables(settings: ModelSettings, key: Array) -> Variables:
    """Initialises the classifier, and redraws its kernels if `model.init` names an initialiser."""
    model_key, kernel_key = jax.random.split(key)
    images = jnp.zeros((1, settings.image_size, settings.image_size, 3))
    variables = dict(make_model(settings).init(model_key, images))
    initialiser = INITIALISERS[settings.init]
    if initialiser is None:
        return variables
    kernels = {name: leaf for name, leaf in named_leaves(variables).items() if name.endswith(".kernel")}
    keys = dict(zip(kernels, jax.random.split(kernel_key, len(kernels)), strict=True))
    return with_leaves(variables, {name: initialiser(keys[name], leaf.shape) for name, leaf in kernels.items()})


def pretrained_variables(backbone: str, source: str, shapes: Variables) -> Variables:
    """Loads the backbone from a hub name or a file, and the last layer too if it has the right number of outputs."""
    if not source:
        return {}
    tensors, origin = read_pretrained(source), f"model.pretrained={source}"
    head = {name: leaf for name, leaf in named_leaves(shapes).items() if name.startswith(f"params.{HEAD}.")}
    rest = {name: leaf for name, leaf in named_leaves(shapes).items() if name not in head}
    variables = backbone_variables(find_backbone("model.name", backbone).weights, rest, "", tensors, origin)
    head_tensors = {_OTHER_HEADS.sub(f"{HEAD}.", name): tensor for name, tensor in tensors.items()}
    if not mismatched_variables(head, head_tensors, ["*"]):
        return variables | from_torch(head, head_tensors, origin)
    log.info("The backbone is from %s. That has no last layer for these classes, so %s starts anew.", source, HEAD)
    return variables
