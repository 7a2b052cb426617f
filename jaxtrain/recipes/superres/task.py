"""Builds the `Task` of super-resolution, and checks its settings."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.defaults import base_config
from jaxtrain.config.loading import with_int_lists, with_overrides
from jaxtrain.config.validation import refuse_together, require_bounds, require_size_setting
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import Batch, Objective, Pictures, Task
from jaxtrain.errors import require_choice
from jaxtrain.recipes.superres import degrade, model, pairs
from jaxtrain.recipes.superres.data import Patches, first_slice_shape
from jaxtrain.recipes.superres.evaluate import ScanEvaluator, make_evaluator
from jaxtrain.recipes.superres.losses import LossSettings, critic_loss, load_criterion, model_loss
from jaxtrain.recipes.superres.metrics import HIGHER_IS_BETTER
from jaxtrain.recipes.superres.pictures import draw_comparison
from jaxtrain.recipes.superres.predict import Restorer, export_programs, predict
from jaxtrain.trees import Variables

_BOUNDS = {
    "model.width": (1, inf),
    "model.levels": (1, inf),
    "model.dropout": (0, 0.99),
    "critic.weight": (0, inf),
    "critic.repeats": (1, inf),
    "critic.lr": (0, inf),
    "critic.width": (0, inf),
    "critic.blocks": (0, inf),
    "critic.dropout": (0, 0.99),
    "data.channels": (0, inf),
    "data.patches_per_scan": (0, inf),
    "data.slice_axis": (0, 2),
    "data.peak": (0, inf),
    "data.val_share": (0, 0.99),
    "data.test_share": (0, 0.99),
    "data.cached_gb": (0, inf),
    "data.generated.count": (1, inf),
    "data.generated.size": (16, 4096),
    "degrade.factors": (1, 64),
    "degrade.blur": (0, 4),
    "degrade.noise": (0, 4),
    "test.stride": (0, 4096),
    "test.batch_size": (1, inf),
}
_CHOICES = {
    "model.name": model.MODELS,
    "model.norm": model.NORMS,
    "model.activation": model.ACTIVATIONS,
    "critic.name": model.CRITICS,
    "degrade.along": degrade.AXES,
    "data.split": pairs.SPLITS,
    "test.metric": HIGHER_IS_BETTER,
}


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    config = with_int_lists(config, "data.size")
    _check_settings(config)
    settings = LossSettings.from_config(config)
    slice_shape = cache(partial(first_slice_shape, config))
    objectives = {}
    if settings.model.critic.enabled:
        objectives["critic"] = _critic_objective(config, settings)
    objectives["model"] = make_objective(config, partial(model_loss, settings), trains=("model.*",))
    return Task(
        from_data={"data.size": lambda: list(slice_shape()[:2]), "data.channels": lambda: slice_shape()[2]},
        weights_depend_on=("model.residual", "model.activation", "model.norm"),
        init=partial(model.random_variables, settings.model),
        objectives=objectives,
        source=partial(_open_training_data, config),
        evaluator=partial(make_evaluator, config),
        final_test=partial(ScanEvaluator, config, "test") if config.data.test_share else None,
        metric=config.test.metric,
        higher_is_better=HIGHER_IS_BETTER[config.test.metric],
        pictures=partial(_draw_batch, Restorer(config), config.test.batch_size),
        predict=partial(predict, config),
        programs=partial(export_programs, config),
        score=lambda folder: ScanEvaluator(config, config.data.split).score_folder(folder),
        pack=partial(pairs.pack, config),
        may_change_on_resume=("data.cached_gb", "test.batch_size"),
        memory_settings=("data.size", "model.width", "test.batch_size"),
    )


def _critic_objective(config: ConfigDict, settings: LossSettings) -> Objective:
    """Returns the critic's objective, with plain Adam at a constant learning rate whatever the model's optimiser is."""
    overrides = {
        "steps": config.steps,
        "optimizer.frozen": config.optimizer.frozen,
        "optimizer.name": "adam",
        "optimizer.lr": config.critic.lr,
        "optimizer.betas": [0.5, 0.999],
        "schedule.name": "constant",
        "schedule.warmup_ratio": 0.0,
    }
    adam_config = with_overrides(base_config(), overrides)
    loss = partial(critic_loss, settings)
    return make_objective(adam_config, loss, trains=("critic.*",), repeats=config.critic.repeats)


def _open_training_data(config: ConfigDict) -> Patches:
    # Only training ranks checkpoints by `test.metric`, so checking it here lets `--mode=eval` take any split.
    if config.test.metric == "loss" and config.data.split != "val":
        refuse_together(config, "test.metric", "data.split", "Only the val split has a loss.")
    return Patches(config, "train")


def _draw_batch(restorer: Restorer, max_patches: int, variables: Variables, batch: Batch) -> Pictures:
    outputs = restorer.restore_patches(variables, batch["input"][:max_patches])
    return {"patches": draw_comparison(batch["input"], outputs, batch["target"])}


def _check_settings(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    for key, choices in _CHOICES.items():
        require_choice(key, config[key], choices)
    load_criterion(config.loss.name)
    if config.data.size:
        require_size_setting(config, "data.size", least=1)
    if config.data.val_share + config.data.test_share >= 1:
        refuse_together(config, "data.val_share", "data.test_share", "They leave nothing to train on.")
    if config.data.peak and config.data.peak <= config.data.floor:
        refuse_together(config, "data.floor", "data.peak", "The floor must lie below the peak.")
    if config.critic.weight and config.critic.name == "none":
        refuse_together(config, "critic.weight", "critic.name", "Choose dcgan or dense.")
