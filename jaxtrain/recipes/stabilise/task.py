"""Builds the video-stabilisation task from a config."""

from functools import partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten
from jaxtrain.config.validation import require_bounds, require_ranges, require_size_setting
from jaxtrain.data.motion.settings import check_motion
from jaxtrain.engine.build import frozen_network
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import FirstWeightsKey, Task, Terms
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.backbones.registry import BACKBONES, find_backbone
from jaxtrain.nn.liteflownet import check_flow_net_settings
from jaxtrain.recipes.stabilise.data import training_source
from jaxtrain.recipes.stabilise.evaluate import Evaluator
from jaxtrain.recipes.stabilise.model import init_variables
from jaxtrain.recipes.stabilise.objective import LossSettings, training_loss
from jaxtrain.recipes.stabilise.pictures import BatchPictures
from jaxtrain.recipes.stabilise.predict import InferenceSettings, Stabiliser, export_programs, predict
from jaxtrain.recipes.stabilise.pretrained import adapt_tensors, pretrained_variables

_RESNETS = [name for name in BACKBONES if name.startswith("resnet")]
_BOUNDS = {
    "data.matches": (1, inf),
    "test.clips": (1, inf),
    "test.frames": (1, inf),
    "test.samples": (1, inf),
    "data.shake.shift": (0, 0.2),
    "data.shake.zoom": (0, 0.2),
    "data.shake.tilt": (0, 0.2),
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
    _check_config(config)
    loss_settings = LossSettings.from_config(config)
    terms = Terms([f"loss_{name}" for name in loss_settings.weights], shared="offsets.kernel")
    stabiliser = Stabiliser(InferenceSettings.from_config(config))
    frozen = {}
    if config.flow.weights:
        frozen["flow"] = frozen_network(config, "flow", flatten(config.flow.model, "model."))
    return Task(
        init=partial(init_variables, loss_settings.model),
        pretrained=partial(pretrained_variables, config),
        frozen=frozen,
        adapt_tensors=partial(adapt_tensors, config),
        weights_depend_on=("model.differences", "model.gain", "data.size"),
        objectives={"stabilise": make_objective(config, partial(training_loss, loss_settings), terms=terms)},
        source=partial(training_source, config),
        evaluator=partial(Evaluator, config, stabiliser),
        metric=config.test.metric,
        higher_is_better=False,
        pictures=BatchPictures(loss_settings, tuple(config.data.size)),
        predict=partial(predict, config, stabiliser),
        programs=partial(export_programs, config),
        score=lambda folder: Evaluator(config, stabiliser).score_folder(folder),
        may_change_on_resume=(FirstWeightsKey("*.pretrained"), "data.cached_gb"),
        memory_settings=("data.size", "test.size"),
    )


def _check_config(config: ConfigDict) -> None:
    check_motion(config)
    check_flow_net_settings(config, "flow.model")
    require_ranges(config, _BOUNDS)
    require_bounds(config, {"model.hidden": (1, inf)})
    require_bounds(config, {f"loss.weights.{name}": (0, inf) for name in config.loss.weights})
    require_choice("test.metric", config.test.metric, ("jitter", "loss"))
    for key in ("data.size", "test.size"):
        require_size_setting(config, key)
    for key in ("model.name", "loss.encoder.name"):
        if ":" not in config[key]:
            require_choice(key, config[key], _RESNETS)
        find_backbone(key, config[key])
    if not any(config.loss.weights.values()):
        raise UsageError("All of loss.weights are 0, so there is nothing to learn.")
