"""Builds the classifier, and its random or pretrained weights."""

import logging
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
from jaxtrain.nn.classifier import HEAD, Classifier
from jaxtrain.trees import Variables, named_leaves, with_leaves
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch, refuse_extra_tensors

log = logging.getLogger(__name__)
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
    return Classifier(settings.name, settings.output_count, dtype, settings.dropout, batch_norm_axis)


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


def pretrained_variables(source: str, shapes: Variables) -> Variables:
    """Loads the backbone from a hub name or a file, and the last layer too if it has the right number of outputs."""
    if not source:
        return {}
    tensors = read_pretrained(source)
    params = dict(shapes["params"])
    head_bias = tensors.get(f"{HEAD}.bias")
    if head_bias is None or head_bias.shape != params[HEAD]["bias"].shape:
        log.info("%s was trained on other classes, so its last layer, %s, starts anew.", source, HEAD)
        del params[HEAD]
    origin = f"model.pretrained={source}"
    refuse_extra_tensors(shapes, tensors, origin)
    return from_torch(shapes | {"params": params}, tensors, origin)
