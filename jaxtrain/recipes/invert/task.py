"""Builds the `Task` of inversion or reconstruction, and checks its settings."""

from functools import partial
from math import inf

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten, load_config
from jaxtrain.config.validation import refuse_together, require_bounds
from jaxtrain.data.labelled.source import LabelledImages, check_data, training_classes
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Frozen, Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.recipes.invert import features, model, statistics
from jaxtrain.recipes.invert.data import ImageIndices
from jaxtrain.recipes.invert.evaluate import InversionEvaluator, ReconstructionEvaluator
from jaxtrain.recipes.invert.losses import inversion_loss
from jaxtrain.recipes.invert.predict import write_inverted, write_reconstructed
from jaxtrain.recipes.invert.settings import InversionSettings
from jaxtrain.trees import Variables

_FROZEN_NETWORKS = ("classifier", "judge")
_BOUNDS = {
    "loss.weights.cross_entropy": (0, inf),
    "loss.weights.statistics": (0, inf),
    "loss.weights.prior": (0, inf),
    "loss.projections": (1, inf),
    "loss.jitter": (0, inf),
    "invert.images": (1, inf),
    "reconstruct.width": (1, inf),
    "reconstruct.blocks": (0, inf),
    "reconstruct.distortion": (0, inf),
    "test.batch_size": (1, inf),
    "data.size": (11, 4096),  # SSIM's window is 11 pixels wide.
}


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check_settings(config)
    settings = InversionSettings.from_config(config)
    is_inversion = config.goal == "invert"
    return Task(
        from_data={"data.classes": partial(training_classes, config.data)},
        frozen={name: _frozen_classifier(config, name) for name in _FROZEN_NETWORKS},
        init=partial(_init_variables, settings),
        prepare=partial(statistics.measure_targets, config),
        objectives={config.goal: make_objective(config, partial(inversion_loss, settings))},
        source=partial(_open_training_data, config),
        evaluator=partial(InversionEvaluator if is_inversion else ReconstructionEvaluator, config),
        metric="judge_accuracy",
        predict=partial(write_inverted if is_inversion else write_reconstructed, config),
        may_change_on_resume=("data.cached_gb", "test.batch_size"),
        memory_settings=("data.size", "invert.images", "test.batch_size"),
    )


def _open_training_data(config: ConfigDict) -> ImageIndices | LabelledImages:
    if config.goal == "invert":
        return ImageIndices(model.target_labels(InversionSettings.from_config(config)))
    return LabelledImages.of_split(config.data, config.data.train_split, training=True)


def _init_variables(settings: InversionSettings, key: Array) -> Variables:
    """Returns random variables. The target moments are zeros of the right shapes, until `measure_targets` sets them."""
    model_key, constants_key = jax.random.split(key)
    variables = model.random_variables(settings, model_key)
    variables["constants"] = features.random_constants(settings, constants_key)

    def dummy_moments() -> statistics.Moments:
        images = jnp.zeros((1, *settings.image_shape))
        labels = jnp.zeros(1, int)
        frozen = {"classifier": features.make_classifier(settings).init(key, images)}
        return statistics.measure_batch(settings, variables | {"frozen": frozen}, images, labels).moments()

    targets = jax.tree.map(lambda moments: jnp.zeros(moments.shape), jax.eval_shape(dummy_moments))
    return variables | {"targets": targets}


def _frozen_classifier(config: ConfigDict, name: str) -> Frozen:
    """Describes the network of the config's section `name` as a run of `classify` on the same data."""
    section = config[name]
    overrides = {
        **flatten(config.data, "data."),
        "seed": section.seed,
        "precision": config.precision,
        "history": False,
        **flatten(section.model, "model."),
        **flatten(section.overrides),
    }
    return Frozen(load_config(section.config, overrides), section.weights)


def _check_settings(config: ConfigDict) -> None:
    check_data(config.data)
    require_bounds(config, _BOUNDS)
    require_choice("goal", config.goal, ("invert", "reconstruct"))
    require_choice("loss.features", config.loss.features, features.FEATURE_GROUPS)
    for name in _FROZEN_NETWORKS:
        find_backbone(f"{name}.model.name", config[name].model.name)
    if config.data.kind != "multiclass":
        refuse_together(config, "data.kind", "goal", "It needs a multiclass classifier.")
    if config.goal == "invert" and config.batch_size > config.invert.images:
        refuse_together(config, "batch_size", "invert.images", "A batch cannot hold more images than there are.")
    if config.classifier == config.judge:
        refuse_together(config, "classifier.seed", "judge.seed", "The judge would be the classifier itself.")
