"""Builds the optical-flow task from a config."""

from functools import partial
from math import inf

import jax
from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten
from jaxtrain.config.settings import settings_from
from jaxtrain.config.validation import require_bounds, require_size_setting
from jaxtrain.data.motion.settings import check_blur
from jaxtrain.engine.build import frozen_network
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.liteflownet import check_flow_net_settings
from jaxtrain.recipes.flow.data import training_source
from jaxtrain.recipes.flow.evaluate import Evaluator, main_metric
from jaxtrain.recipes.flow.losses import STUDENT_PAIRINGS, LossSettings, student_loss, supervised_loss
from jaxtrain.recipes.flow.model import (
    ModelSettings,
    adapt_tensors,
    estimate_sample_flows,
    init_student_from_teacher,
    init_variables,
)
from jaxtrain.recipes.flow.pictures import draw_batch
from jaxtrain.recipes.flow.predict import export_programs, predict


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check_config(config)
    model = ModelSettings.from_config(config)
    if model.has_teacher:
        loss = partial(student_loss, model, settings_from(LossSettings, config.loss))
        shared_with_teacher = flatten(config.model, "model.") | flatten(config.data, "data.")
        frozen = {"teacher": frozen_network(config, "teacher", shared_with_teacher)}
    else:
        loss = partial(supervised_loss, model)
        frozen = {}
    return Task(
        init=partial(init_variables, model),
        frozen=frozen,
        prepare=init_student_from_teacher if model.has_teacher else dict,
        adapt_tensors=partial(adapt_tensors, model),
        weights_depend_on=("model.normalised",),
        objectives={"flow": make_objective(config, loss)},
        source=partial(training_source, config),
        evaluator=partial(Evaluator, config),
        metric=main_metric(config),
        higher_is_better=model.has_teacher,  # A student is ranked by PSNR, and a teacher by end-point error.
        pictures=partial(draw_batch, jax.jit(partial(estimate_sample_flows, model))),
        predict=partial(predict, config),
        programs=partial(export_programs, config),
        score=lambda folder: Evaluator(config).score_folder(folder),
        may_change_on_resume=("data.cached_gb",),
        memory_settings=("data.crop", "model.width", "test.size"),
    )


def _check_config(config: ConfigDict) -> None:
    check_blur(config)
    check_flow_net_settings(config, "model")
    require_size_setting(config, "test.size")
    require_bounds(config, {"data.gap": (1, 1000), "test.pairs": (0, inf)})
    require_choice("loss.name", config.loss.name, ["supervised", *STUDENT_PAIRINGS])
