"""The recipe as the engine sees it."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.defaults import base_config
from jaxtrain.config.loading import with_overrides, with_whole_numbers
from jaxtrain.config.validation import refuse_together, require_bounds, require_size_setting
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import Objective, Task
from jaxtrain.errors import require_choice
from jaxtrain.recipes.superres import degrade, losses, model, pairs
from jaxtrain.recipes.superres.data import Patches, slice_shape
from jaxtrain.recipes.superres.evaluate import OnScans, make_evaluator
from jaxtrain.recipes.superres.metrics import HIGHER_IS_BETTER
from jaxtrain.recipes.superres.pictures import panels
from jaxtrain.recipes.superres.predict import Restorer, predict, programs

_BOUNDS = {
    **dict.fromkeys(("model.width", "model.levels", "critic.repeats", "test.batch_size"), (1, inf)),
    **{f"critic.{key}": (0, inf) for key in ("width", "blocks", "weight", "lr")},
    **{f"data.{key}": (0, inf) for key in ("channels", "patches_per_scan", "peak", "cached_gb")},
    "test.stride": (0, 4096),
    **dict.fromkeys(("model.dropout", "critic.dropout", "data.val_share", "data.test_share"), (0, 0.99)),
    **dict.fromkeys(("degrade.blur", "degrade.noise"), (0, 4)),
    "degrade.factors": (1, 64),
    "data.slice_axis": (0, 2),
    "data.generated.count": (1, inf),
    "data.generated.size": (16, 4096),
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
    config = with_whole_numbers(config, "data.size")
    _check(config)
    shape, restorer, shown = cache(partial(slice_shape, config)), Restorer(config), config.test.batch_size
    critic = {} if config.critic.name == "none" else {"critic": _critic_objective(config)}
    return Task(
        from_data={"data.size": lambda: list(shape()[:2]), "data.channels": lambda: shape()[2]},
        weights_depend_on=("model.residual", "model.activation", "model.norm"),
        init=partial(model.random_variables, config),
        objectives=critic | {"model": make_objective(config, partial(losses.model_loss, config), trains=("model.*",))},
        source=partial(_checked_source, config),
        evaluator=partial(make_evaluator, config),
        final_test=partial(OnScans, config, "test") if config.data.test_share else None,
        metric=config.test.metric,
        higher_is_better=HIGHER_IS_BETTER[config.test.metric],
        pictures=lambda variables, batch: {
            "patches": panels(batch["input"], restorer.patches(variables, batch["input"][:shown]), batch["target"])
        },
        predict=partial(predict, config),
        programs=partial(programs, config),
        score=lambda folder: OnScans(config, config.data.split).score_folder(folder),
        pack=partial(pairs.pack, config),
        may_change_on_resume=("data.cached_gb", "test.batch_size"),
        memory_settings=("data.size", "model.width", "test.batch_size"),
    )


def _critic_objective(config: ConfigDict) -> Objective:
    """Plain Adam at a constant rate, whatever the model's optimiser is."""
    plain = with_overrides(
        base_config(),
        {key: config[key] for key in ("steps", "optimizer.frozen")}
        | {"optimizer.name": "adam", "optimizer.lr": config.critic.lr, "optimizer.betas": [0.5, 0.999]}
        | {"schedule.name": "constant", "schedule.warmup_ratio": 0.0},
    )
    return make_objective(
        plain, partial(losses.critic_loss, config), trains=("critic.*",), repeats=config.critic.repeats
    )


def _check(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    for key, valid in _CHOICES.items():
        require_choice(key, config[key], valid)
    losses.criterion(config)
    if config.data.size:
        require_size_setting(config, "data.size", least=1)
    if config.data.val_share + config.data.test_share >= 1:
        refuse_together(config, "data.val_share", "data.test_share", "They leave nothing to train on.")
    if config.data.peak and config.data.peak <= config.data.floor:
        refuse_together(config, "data.floor", "data.peak", "The floor must lie below the peak.")
    if config.critic.weight and config.critic.name == "none":
        refuse_together(config, "critic.weight", "critic.name", "Choose dcgan or dense.")


def _checked_source(config: ConfigDict) -> Patches:
    """Only training needs the deciding score, so `eval` may take any split."""
    if config.test.metric == "loss" and config.data.split != "val":
        refuse_together(config, "test.metric", "data.split", "Only the val split has a loss.")
    return Patches(config, "train")
