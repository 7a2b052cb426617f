"""The frozen classifiers, and the feature maps whose statistics are matched."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.classifier import Classifier
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.recipes.invert.settings import InversionSettings
from jaxtrain.trees import Variables

FeatureMaps = dict[str, Array]  # Each map is (B, ..., C).
# The groups of maps that each value of `loss.features` selects.
FEATURE_GROUPS = {
    "none": (),
    "last": ("hidden",),
    "all": ("layers", "hidden"),
    "untrained": ("untrained",),
    "projections": ("projections",),
    "relu_projections": ("relu_projections",),
    "combined": ("layers", "hidden", "projections"),
}


def make_classifier(settings: InversionSettings) -> Classifier:
    """Builds the network that the images are optimised against."""
    return Classifier(settings.classifier_backbone, settings.class_count, compute_dtype(settings.precision))


def make_judge(settings: InversionSettings) -> Classifier:
    """Builds the network that only scores the images."""
    return Classifier(settings.judge_backbone, settings.class_count, compute_dtype(settings.precision))


def random_constants(settings: InversionSettings, key: Array) -> Variables:
    """Returns what the features need besides the classifier: an untrained network, random projections or nothing."""
    groups = FEATURE_GROUPS[settings.loss.features]
    if "untrained" in groups:
        return {"untrained": dict(make_classifier(settings).init(key, jnp.zeros((1, *settings.image_shape))))}
    if "projections" not in groups and "relu_projections" not in groups:
        return {}
    direction_key, offset_key = jax.random.split(key)
    directions = jax.random.normal(direction_key, (3 * settings.image_size**2, settings.loss.projections))
    return {
        "directions": directions / jnp.linalg.norm(directions, axis=0),
        "offsets": jax.random.normal(offset_key, (settings.loss.projections,)),
        "centre": jnp.zeros(settings.image_shape),  # `measure_targets` replaces this with the mean training image.
    }


def logits_and_features(settings: InversionSettings, variables: Variables, images: Array) -> tuple[Array, FeatureMaps]:
    """Returns the classifier's logits (B, K) and the selected feature maps, for normalised images (B, H, W, 3)."""
    groups = FEATURE_GROUPS[settings.loss.features]
    constants = variables.get("constants", {})
    classifier = make_classifier(settings)
    logits, hidden, layers = _apply_and_record(classifier, variables["frozen"]["classifier"], images)
    if "untrained" in groups:
        _, hidden, layers = _apply_and_record(classifier, constants["untrained"], images)
        return logits, layers | {"hidden": hidden}

    maps: FeatureMaps = {}
    if "layers" in groups:
        maps |= layers
    if "hidden" in groups:
        maps["hidden"] = hidden
    if "directions" in constants:
        projections = (images - constants["centre"]).reshape(len(images), -1) @ constants["directions"]
        if "relu_projections" in groups:
            projections = jax.nn.relu(projections + constants["offsets"])
        maps["projections"] = projections
    return logits, maps


def _apply_and_record(classifier: Classifier, variables: Variables, images: Array) -> tuple[Array, Array, FeatureMaps]:
    """Returns the logits, the last hidden layer, and the input of each BatchNorm."""
    batch_norm_inputs: FeatureMaps = {}

    def record(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if isinstance(context.module, BatchNorm) and context.method_name == "__call__":
            batch_norm_inputs[".".join(context.module.path)] = args[0]
        return method(*args, **kwargs)

    with nn.intercept_methods(record):
        logits, hidden = classifier.apply(variables, images)
    return logits, hidden, batch_norm_inputs  # type: ignore[return-value]
