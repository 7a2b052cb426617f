"""The recipe as the engine sees it."""

from functools import partial

from ml_collections import ConfigDict

from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import FirstWeightsKey, Task
from jaxtrain.recipes.segdepth import pictures, pretrained
from jaxtrain.recipes.segdepth.checks import check
from jaxtrain.recipes.segdepth.data import Streams, needs_stored_disparity
from jaxtrain.recipes.segdepth.disparity import StoredDisparity
from jaxtrain.recipes.segdepth.evaluate import Evaluator, deciding_metric
from jaxtrain.recipes.segdepth.inference import programs
from jaxtrain.recipes.segdepth.layouts import class_names
from jaxtrain.recipes.segdepth.model import random_variables
from jaxtrain.recipes.segdepth.objective import training_loss
from jaxtrain.recipes.segdepth.predict import predict

_MAY_CHANGE_ON_RESUME = (
    FirstWeightsKey("*.pretrained"),
    FirstWeightsKey("model.load.*"),
    "model.rematerialise",
    "data.cached_gb",
    "disparity.weights",
    "disparity.cache",
    "disparity.ahead",
)


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    check(config)
    segments = bool(config.loss.weights.segmentation)
    from_data: dict = {"data.classes": partial(class_names, config.data)} if segments else {}
    from_data |= {"disparity.digest": lambda: StoredDisparity(config).digest} if needs_stored_disparity(config) else {}
    return Task(
        from_data=from_data,
        init=partial(random_variables, config),
        pretrained=partial(pretrained.pretrained_variables, config),
        adapt_tensors=partial(pretrained.adapt_tensors, config),
        replaceable_tensors=("depth.*", "segmentation.*", "pose.*"),
        weights_depend_on=("model.dilated", "model.decoder.rates"),
        objectives={"segdepth": make_objective(config, partial(training_loss, config))},
        source=partial(Streams, config),
        evaluator=partial(Evaluator, config),
        metric=deciding_metric(config),
        higher_is_better=segments,
        pictures=pictures.OfBatch(config),
        preview=partial(pictures.preview, config),
        predict=partial(predict, config),
        programs=partial(programs, config),
        score=lambda folder: Evaluator(config).score_folder(folder),
        may_change_on_resume=_MAY_CHANGE_ON_RESUME,
        memory_settings=("data.crop", "model.rematerialise"),
    )
