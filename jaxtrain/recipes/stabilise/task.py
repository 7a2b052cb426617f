"""The recipe as the engine sees it."""

from functools import partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.config.loading import flatten
from jaxtrain.config.validation import require_bounds, require_ranges, require_size_setting
from jaxtrain.data.motion.settings import check_motion
from jaxtrain.engine.build import frozen_network
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import FirstWeightsKey, Task, Terms
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.classifier import BACKBONES
from jaxtrain.nn.liteflownet import check_shape
from jaxtrain.recipes.stabilise import losses, model, pictures
from jaxtrain.recipes.stabilise.data import training_source
from jaxtrain.recipes.stabilise.evaluate import Evaluator
from jaxtrain.recipes.stabilise.predict import Stabiliser, predict, programs

_BOUNDS = {
    **dict.fromkeys(("data.matches", "test.clips", "test.frames", "test.samples"), (1, inf)),
    **{f"data.shake.{key}": (0, 0.2) for key in ("shift", "zoom", "tilt")},
    "data.shake.turn": (0, 45),
    "data.shake.strength": (0, 4),
    "data.shake.correlation": (0, 1),
    "data.scale": (0.1, 8),
    "test.strength": (0, 1),
    "data.border": (0, 2),
    "model.gain": (1e-6, inf),
}


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check(config)
    stabiliser = Stabiliser(config)
    terms = Terms([f"loss_{name}" for name in losses.enabled_terms(config)], "offsets.kernel")
    flow = {"flow": frozen_network(config, "flow", flatten(config.flow.model, "model."))} if config.flow.weights else {}
    return Task(
        init=partial(model.random_variables, config),
        pretrained=partial(model.pretrained_variables, config),
        frozen=flow,
        adapt_tensors=partial(model.adapt_tensors, config),
        weights_depend_on=("model.differences", "model.gain", "data.size"),
        objectives={"stabilise": make_objective(config, partial(losses.training_loss, config), terms=terms)},
        source=partial(training_source, config),
        evaluator=partial(Evaluator, config, stabiliser),
        metric=config.test.metric,
        higher_is_better=False,
        pictures=pictures.OfBatch(config),
        predict=partial(predict, config, stabiliser),
        programs=partial(programs, config),
        score=lambda folder: Evaluator(config, stabiliser).score_folder(folder),
        may_change_on_resume=(FirstWeightsKey("*.pretrained"), "data.cached_gb"),
        memory_settings=("data.size", "test.size"),
    )


def _check(config: ConfigDict) -> None:
    check_motion(config)
    check_shape(config, "flow.model")
    require_ranges(config, _BOUNDS)
    require_bounds(
        config, {"model.hidden": (1, inf)} | dict.fromkeys(flatten(config.loss.weights, "loss.weights."), (0, inf))
    )
    require_choice("test.metric", config.test.metric, ("jitter", "loss"))
    for key in ("data.size", "test.size"):
        require_size_setting(config, key)
    for key in ("model.name", "loss.encoder.name"):
        load_function(key, config[key], BACKBONES)
    if not losses.enabled_terms(config):
        raise UsageError("All of loss.weights are 0, so there is nothing to learn.")
