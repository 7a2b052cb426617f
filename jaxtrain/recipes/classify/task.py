"""Builds the `Task` of image classification and regression, and checks its settings."""

from functools import partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together, require_bounds
from jaxtrain.data.labelled.source import LabelledImages, check_data, training_classes
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import FirstWeightsKey, Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.nn.classifier import HEAD
from jaxtrain.recipes.classify import metrics, mixing
from jaxtrain.recipes.classify.evaluate import Evaluator
from jaxtrain.recipes.classify.losses import LossSettings, classification_loss, load_criterion
from jaxtrain.recipes.classify.model import INITIALISERS, pretrained_variables, random_variables
from jaxtrain.recipes.classify.predict import export_programs, predict
from jaxtrain.recipes.classify.probe import fit_last_layer

_BOUNDS = {
    "mix.mixup": (0, inf),
    "mix.cutmix": (0, inf),
    "mix.chance": (0, 1),
    "mix.switch": (0, 1),
    "loss.smoothing": (0, 1),
    "model.dropout": (0, 0.99),
    "test.batch_size": (1, inf),
    "test.top_k": (0, inf),
    "test.number_classes_from": (-1, inf),
}


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check_settings(config)
    settings = LossSettings.from_config(config)
    trains = [f"{HEAD}.*" if config.model.probe else "*"]
    metric = next(iter(metrics.load_metrics(config)))
    return Task(
        from_data={"data.classes": partial(training_classes, config.data)},
        weights_depend_on=("data.kind",),
        init=partial(random_variables, settings.model),
        pretrained=partial(pretrained_variables, config.model.name, config.model.pretrained),
        prepare=partial(fit_last_layer, config) if config.model.probe else dict,
        prepare_given_weights=True,
        replaceable_tensors=(f"{HEAD}.*",) if config.model.probe else (),
        objectives={"classify": make_objective(config, partial(classification_loss, settings), trains=trains)},
        source=partial(LabelledImages.of_split, config.data, config.data.train_split, training=True),
        summarise_epoch=lambda epoch: metrics.compute_scores(config, epoch["predicted"], epoch["target"]),
        evaluator=partial(Evaluator, config),
        metric=metric,
        higher_is_better=metric not in (*metrics.REGRESSION_METRICS, *config.test.errors),
        predict=partial(predict, config),
        programs=partial(export_programs, config),
        score=lambda path: Evaluator(config).score_file(path),
        may_change_on_resume=(FirstWeightsKey("model.pretrained"), "data.cached_gb", "test.batch_size"),
        memory_settings=("data.size", "test.batch_size"),
    )


def _check_settings(config: ConfigDict) -> None:
    check_data(config.data)
    require_bounds(config, _BOUNDS)
    require_choice("model.init", config.model.init, INITIALISERS)
    require_choice("mix.mode", config.mix.mode, mixing.MODES)
    find_backbone("model.name", config.model.name)
    load_criterion(LossSettings.from_config(config))
    is_regression = config.data.kind == "regression"
    if is_regression and config.loss.smoothing:
        refuse_together(config, "loss.smoothing", "data.kind", "Only classes can be smoothed.")
    if config.loss.name == "cross_entropy" and config.data.kind != "multiclass":
        refuse_together(config, "loss.name", "data.kind", "It is a softmax over classes of which one is true.")
    built_in_metrics = [name for name in config.test.metrics if ":" not in name]
    if any((name in metrics.REGRESSION_METRICS) != is_regression for name in built_in_metrics):
        regression_metrics = " and ".join(metrics.REGRESSION_METRICS)
        refuse_together(config, "test.metrics", "data.kind", f"Regression has {regression_metrics}.")
