"""Builds the video-deblurring task from a config."""

from functools import partial
from math import inf
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten
from jaxtrain.config.validation import require_bounds, require_size_setting
from jaxtrain.data.motion.settings import check_blur
from jaxtrain.engine.build import frozen_network
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.liteflownet import check_flow_net_settings
from jaxtrain.recipes.deblur.data import RecurrentClips
from jaxtrain.recipes.deblur.evaluate import Evaluator
from jaxtrain.recipes.deblur.losses import CRITERIA, carry_shapes, frame_loss
from jaxtrain.recipes.deblur.model import ModelSettings, adapt_tensors, init_variables
from jaxtrain.recipes.deblur.pictures import draw_batch
from jaxtrain.recipes.deblur.predict import Restorer, export_programs, predict

_DATA_KEYS_SHARED_WITH_FLOW = ("suffix", "stills", "val_share", "split_version", "max_side", "cached_gb")
_BOUNDS = {
    "model.deep_width": (1, inf),
    "data.clip_length": (1, inf),
    "test.clips": (1, inf),
    "test.frames": (1, inf),
    "model.blocks": (0, inf),
    "flow.steps": (0, inf),
    "model.width": (2, inf),
}


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check_config(config)
    model = ModelSettings.from_config(config)
    restorer = Restorer(model)
    loss = partial(frame_loss, model, CRITERIA[config.loss.name])
    return Task(
        init=partial(init_variables, model),
        frozen={"flow": frozen_network(config, "flow", _flow_overrides(config))},
        adapt_tensors=adapt_tensors,
        weights_depend_on=("model.differences", "model.aligned", "flow.model.normalised"),
        objectives={"deblur": make_objective(config, loss)},
        carry=carry_shapes(config.data.crop),
        source=partial(RecurrentClips, config.data),
        evaluator=partial(Evaluator, config, restorer),
        metric="psnr",
        pictures=partial(draw_batch, restorer),
        predict=partial(predict, config, restorer),
        programs=partial(export_programs, config),
        score=lambda folder: Evaluator(config, restorer).score_folder(folder),
        may_change_on_resume=("data.cached_gb",),
        memory_settings=("data.crop", "model.width", "test.size"),
    )


def _flow_overrides(config: ConfigDict) -> dict[str, Any]:
    """Returns the changes to `flow.config`, so that a flow network that is trained first sees this run's data."""
    overrides = flatten(config.flow.model, "model.")
    if config.flow.steps:
        overrides["steps"] = config.flow.steps
    overrides |= {"eval_every": -1, "picture_every": -1}
    overrides |= {f"data.{key}": config.data[key] for key in _DATA_KEYS_SHARED_WITH_FLOW}
    return overrides


def _check_config(config: ConfigDict) -> None:
    check_blur(config)
    check_flow_net_settings(config, "flow.model")
    require_size_setting(config, "test.size")
    require_bounds(config, _BOUNDS)
    require_choice("loss.name", config.loss.name, CRITERIA)
