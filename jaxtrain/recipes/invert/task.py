"""The recipe as the engine sees it."""

from functools import partial
from math import inf

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.config.loading import flatten, load_config
from jaxtrain.config.validation import refuse_together, require_bounds
from jaxtrain.data.labelled.source import LabelledImages, check_data, training_classes
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Frozen, Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.classifier import BACKBONES
from jaxtrain.recipes.invert import evaluate, features, model, predict, statistics
from jaxtrain.recipes.invert.data import Slots
from jaxtrain.recipes.invert.losses import inversion_loss
from jaxtrain.trees import Variables

_NETWORKS = ("classifier", "judge")
_BOUNDS = {
    **{f"loss.weights.{key}": (0, inf) for key in ("cross_entropy", "statistics", "prior")},
    **dict.fromkeys(("loss.projections", "invert.images", "reconstruct.width", "test.batch_size"), (1, inf)),
    **dict.fromkeys(("loss.jitter", "reconstruct.blocks", "reconstruct.distortion"), (0, inf)),
    "data.size": (11, 4096),  # SSIM's window.
}


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check(config)
    inverts, data = config.goal == "invert", config.data
    return Task(
        from_data={"data.classes": partial(training_classes, data)},
        frozen={name: _frozen(config, name) for name in _NETWORKS},
        init=partial(_init, config),
        prepare=partial(statistics.with_measured_targets, config),
        objectives={config.goal: make_objective(config, partial(inversion_loss, config))},
        source=lambda: (
            Slots(model.intended_classes(config)) if inverts else LabelledImages.of_split(data, data.train_split, True)
        ),
        evaluator=partial(evaluate.inversion_evaluator if inverts else evaluate.reconstruction_evaluator, config),
        metric="judge_accuracy",
        predict=partial(predict.write_inverted if inverts else predict.write_reconstructed, config),
        may_change_on_resume=("data.cached_gb", "test.batch_size"),
        memory_settings=("data.size", "invert.images", "test.batch_size"),
    )


def _init(config: ConfigDict, key: Array) -> Variables:
    own_key, constants_key = jax.random.split(key)
    variables = model.random_variables(config, own_key) | {
        "constants": features.random_constants(config, constants_key)
    }

    def targets() -> statistics.Moments:
        images, labels = jnp.zeros((1, config.data.size, config.data.size, 3)), jnp.zeros(1, int)
        frozen = {"classifier": features.network(config, "classifier").init(key, images)}
        return statistics.batch_sums(config, variables | {"frozen": frozen}, images, labels).moments()

    return variables | {"targets": jax.tree.map(lambda x: jnp.zeros(x.shape), jax.eval_shape(targets))}


def _frozen(config: ConfigDict, name: str) -> Frozen:
    """A run of `classify` on the same data."""
    settings = config[name]
    own = {"seed": settings.seed, "precision": config.precision, "history": False}
    own |= flatten(settings.model, "model.") | flatten(settings.overrides)
    return Frozen(load_config(settings.config, flatten(config.data, "data.") | own), settings.weights)


def _check(config: ConfigDict) -> None:
    check_data(config.data)
    require_bounds(config, _BOUNDS)
    require_choice("goal", config.goal, ("invert", "reconstruct"))
    require_choice("loss.features", config.loss.features, features.CHOICES)
    for name in _NETWORKS:
        load_function(f"{name}.model.name", config[name].model.name, BACKBONES)
    if config.data.kind != "multiclass":
        refuse_together(config, "data.kind", "goal", "It needs a multiclass classifier.")
    if config.goal == "invert" and config.batch_size > config.invert.images:
        refuse_together(config, "batch_size", "invert.images", "A batch cannot hold more images than there are.")
    if config.classifier == config.judge:
        refuse_together(config, "classifier.seed", "judge.seed", "The judge would be the classifier itself.")
