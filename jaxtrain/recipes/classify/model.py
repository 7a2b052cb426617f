"""The network of a config, and where its first weights come from."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.classifier import HEAD, Classifier
from jaxtrain.trees import Variables, named_leaves, with_leaves
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch, refuse_extra_tensors

log = logging.getLogger(__name__)
INITIALISERS: dict[str, Any] = {
    "own": None,
    "xavier": initializers.variance_scaling(2, "fan_avg", "uniform"),
    "he": initializers.variance_scaling(2, "fan_in", "normal"),
    "lecun": initializers.variance_scaling(1, "fan_in", "normal"),
    "orthogonal": initializers.orthogonal(),
}


def make_model(config: ConfigDict) -> Classifier:
    outputs = 1 if config.data.kind == "binary" else max(len(config.data.classes), 1)
    return Classifier(config.model.name, outputs, compute_dtype(config.precision), config.model.dropout)


def transformed(config: ConfigDict, key: str, outputs: Array) -> Array:
    """Through each function of the outputs (B, K) that the key lists."""
    for name in config[key]:
        outputs = load_function(key, name)(outputs)
    return outputs


def random_variables(config: ConfigDict, key: Array) -> Variables:
    own_key, other_key = jax.random.split(key)
    variables = dict(make_model(config).init(own_key, jnp.zeros((1, config.data.size, config.data.size, 3))))
    if (initialiser := INITIALISERS[config.model.init]) is None:
        return variables
    kernels = {name: leaf for name, leaf in named_leaves(variables).items() if name.endswith(".kernel")}
    keys = dict(zip(kernels, jax.random.split(other_key, len(kernels)), strict=True))
    return with_leaves(variables, {name: initialiser(keys[name], leaf.shape) for name, leaf in kernels.items()})


def pretrained_variables(source: str, shapes: Variables) -> Variables:
    """The last layer is taken too if it has as many outputs."""
    if not source:
        return {}
    tensors, params = read_pretrained(source), dict(shapes["params"])
    if f"{HEAD}.bias" not in tensors or tensors[f"{HEAD}.bias"].shape != params[HEAD]["bias"].shape:
        log.info("%s was trained on other classes, so its last layer, %s, starts anew.", source, HEAD)
        del params[HEAD]
    origin = f"model.pretrained={source}"
    refuse_extra_tensors(shapes, tensors, origin)
    return from_torch(shapes | {"params": params}, tensors, origin)
