"""The feature maps whose statistics are matched."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.classifier import Classifier
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.trees import Variables

Maps = dict[str, Array]  # Each (B, ..., C).
CHOICES = {
    "none": (),
    "last": ("hidden",),
    "all": ("layers", "hidden"),
    "untrained": ("untrained",),
    "projections": ("projections",),
    "relu_projections": ("relu_projections",),
    "combined": ("layers", "hidden", "projections"),
}


def network(config: ConfigDict, name: str) -> Classifier:
    """The `classifier` or the `judge`."""
    return Classifier(config[name].model.name, len(config.data.classes), compute_dtype(config.precision))


def random_constants(config: ConfigDict, key: Array) -> Variables:
    """What the chosen features need besides the classifier. The `centre` is to become the mean training image."""
    chosen, shape = CHOICES[config.loss.features], (config.data.size, config.data.size, 3)
    if "untrained" in chosen:
        return {"untrained": dict(network(config, "classifier").init(key, jnp.zeros((1, *shape))))}
    if not any(name.endswith("projections") for name in chosen):
        return {}
    direction_key, bias_key = jax.random.split(key)
    directions = jax.random.normal(direction_key, (3 * config.data.size**2, config.loss.projections))
    return {
        "directions": directions / jnp.linalg.norm(directions, axis=0),
        "offsets": jax.random.normal(bias_key, (config.loss.projections,)),
        "centre": jnp.zeros(shape),
    }


def _through(model: Classifier, variables: Variables, images: Array) -> tuple[Array, Array, Maps]:
    """The logits, the last hidden layer, and the input of each BatchNorm."""
    layers: Maps = {}

    def record(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if isinstance(context.module, BatchNorm) and context.method_name == "__call__":
            layers[".".join(context.module.path)] = args[0]
        return call(*args, **kwargs)

    with nn.intercept_methods(record):
        logits, hidden = model.apply(variables, images)
    return logits, hidden, layers  # type: ignore[return-value]


def logits_and_features(config: ConfigDict, variables: Variables, images: Array) -> tuple[Array, Maps]:
    """images: (B, H, W, 3), normalised."""
    chosen, constants, model = (
        CHOICES[config.loss.features],
        variables.get("constants", {}),
        network(config, "classifier"),
    )
    logits, hidden, layers = _through(model, variables["frozen"]["classifier"], images)
    if "untrained" in chosen:
        _, hidden, layers = _through(model, constants["untrained"], images)
        return logits, layers | {"hidden": hidden}
    maps = (layers if "layers" in chosen else {}) | ({"hidden": hidden} if "hidden" in chosen else {})
    if "directions" in constants:
        projected = (images - constants["centre"]).reshape(len(images), -1) @ constants["directions"]
        maps["projections"] = (
            jax.nn.relu(projected + constants["offsets"]) if "relu_projections" in chosen else projected
        )
    return logits, maps
