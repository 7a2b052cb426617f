"""Builds the task of semi-supervised segmentation and self-supervised depth from a config."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import FirstWeightsKey, Task
from jaxtrain.recipes.segdepth.checks import check_config
from jaxtrain.recipes.segdepth.data import TrainingStreams, needs_stored_disparity
from jaxtrain.recipes.segdepth.disparity import DisparityCache
from jaxtrain.recipes.segdepth.evaluate import Evaluator, main_metric
from jaxtrain.recipes.segdepth.inference import export_programs
from jaxtrain.recipes.segdepth.layouts import class_names
from jaxtrain.recipes.segdepth.model import init_variables
from jaxtrain.recipes.segdepth.objective import LossSettings, training_loss
from jaxtrain.recipes.segdepth.pictures import BatchPictures
from jaxtrain.recipes.segdepth.predict import predict
from jaxtrain.recipes.segdepth.pretrained import adapt_tensors, pretrained_variables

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
    check_config(config)
    settings = LossSettings.from_config(config)
    learns_segmentation = bool(settings.weights.segmentation)
    from_data: dict[str, Callable[[], Any]] = {}
    if learns_segmentation:
        from_data["data.classes"] = partial(class_names, config.data)
    if needs_stored_disparity(config):
        from_data["disparity.digest"] = lambda: DisparityCache(config).digest
    pictures = BatchPictures(settings, max_rows=config.test.pictures)
    loss = partial(training_loss, settings)
    return Task(
        from_data=from_data,
        init=partial(init_variables, settings.model),
        pretrained=partial(pretrained_variables, config),
        adapt_tensors=partial(adapt_tensors, config),
        replaceable_tensors=("depth.*", "segmentation.*", "pose.*", "imagenet.*stem.*"),
        weights_depend_on=("model.dilated", "model.decoder.rates"),
        # The bare loss is put back, because the original's frozen layers go on updating their BatchNorm statistics.
        objectives={"segdepth": replace(make_objective(config, loss), loss=loss)},
        source=partial(TrainingStreams, config),
        evaluator=partial(Evaluator, config),
        metric=main_metric(config),
        higher_is_better=learns_segmentation,  # Segmentation is ranked by mIoU, and depth by an error.
        pictures=pictures,
        preview=pictures.preview,
        predict=partial(predict, config),
        programs=partial(export_programs, config),
        score=lambda folder: Evaluator(config).score_folder(folder),
        may_change_on_resume=_MAY_CHANGE_ON_RESUME,
        memory_settings=("data.crop", "model.rematerialise"),
    )
