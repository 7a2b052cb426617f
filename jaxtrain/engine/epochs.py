"""Durations that a config gives in epochs."""

import math

from ml_collections import ConfigDict

from jaxtrain.config.defaults import IN_EPOCHS
from jaxtrain.config.loading import with_overrides
from jaxtrain.data.loader import Loader
from jaxtrain.engine.task import Task


def make_loader(task: Task, config: ConfigDict) -> Loader:
    data = config.data
    return Loader(task.source, config.seed, config.batch_size, data.threads, data.workers, data.drop_last)


def in_steps(task: Task, config: ConfigDict) -> ConfigDict:
    """A copy with all its durations in steps. If any is in epochs, this opens the data to count it."""
    epochs = {key: config[other] for key, other in IN_EPOCHS.items() if config[other]}
    if not (epochs or config.schedule.per_epoch or config.weighting.name != "none"):
        return config
    epoch = config.steps_per_epoch or make_loader(task, config).steps_per_epoch
    steps = {key: max(1, math.ceil(count * epoch - 1e-9)) for key, count in epochs.items()}
    return with_overrides(config, steps | {"steps_per_epoch": float(epoch), "eval_changes": config.eval_changes})
