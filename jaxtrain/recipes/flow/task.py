"""The recipe as the engine sees it."""

from functools import partial
from math import inf

import jax
from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten
from jaxtrain.config.validation import require_bounds, require_size_setting
from jaxtrain.data.motion.settings import check_blur
from jaxtrain.engine.build import frozen_network
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.liteflownet import check_shape
from jaxtrain.recipes.flow import losses, model, pictures
from jaxtrain.recipes.flow.data import training_source
from jaxtrain.recipes.flow.evaluate import Evaluator, deciding_metric, estimates
from jaxtrain.recipes.flow.predict import predict, programs


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check(config)
    student, like_this = model.is_student(config), flatten(config.model, "model.") | flatten(config.data, "data.")
    loss = partial(losses.student_loss if student else losses.supervised_loss, config)
    return Task(
        init=partial(model.random_variables, config),
        frozen={"teacher": frozen_network(config, "teacher", like_this)} if student else {},
        prepare=model.starting_as_the_teacher if student else dict,
        adapt_tensors=partial(model.adapt_tensors, config),
        weights_depend_on=("model.normalised",),
        objectives={"flow": make_objective(config, loss)},
        source=partial(training_source, config),
        evaluator=partial(Evaluator, config),
        metric=deciding_metric(config),
        higher_is_better=student,
        pictures=partial(pictures.of_batch, jax.jit(partial(estimates, config))),
        predict=partial(predict, config),
        programs=partial(programs, config),
        score=lambda folder: Evaluator(config).score_folder(folder),
        may_change_on_resume=("data.cached_gb",),
        memory_settings=("data.crop", "model.width", "test.size"),
    )


def _check(config: ConfigDict) -> None:
    check_blur(config)
    check_shape(config, "model")
    require_size_setting(config, "test.size")
    require_bounds(config, {"data.gap": (1, 1000), "test.pairs": (0, inf)})
    require_choice("loss.name", config.loss.name, ["supervised", *losses.STUDENT_PAIRINGS])
