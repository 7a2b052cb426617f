"""From a config to its task."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config import load_config, load_function, with_overrides
from jaxtrain.engine.checks import check_settings
from jaxtrain.engine.task import Evaluation, Frozen, Task, Variables
from jaxtrain.errors import COMMAND, NothingToScore, UsageError


def make_task(config: ConfigDict) -> Task:
    """Checks the config and builds the task that it names. This reads no data."""
    check_settings(config)
    task = _built(config)
    if (split := task.metric.rpartition("/")[0]) and split not in config.data.more_splits:
        raise UsageError(
            f"The best model is chosen by {task.metric}, but data.more_splits={config.data.more_splits} lacks {split}."
        )
    if config.data.more_splits and task.evaluator:
        task = replace(task, evaluator=partial(_with_more_splits, config, task))
    return task


def _built(config: ConfigDict) -> Task:
    """Of `test.metric=SPLIT/METRIC`, the recipe sees only the metric."""
    split, slash, metric = config.get("test", {}).get("metric", "").rpartition("/")
    config = with_overrides(config, {"test.metric": metric}) if split else config
    task = load_function("task", config.task)(config)
    for name in config.extend:
        task = load_function("extend", name)(task, config)
    task = replace(task, metric=split + slash + task.metric)
    return replace(task, init=partial(_with_frozen_networks, task)) if task.frozen else task


def completed(config: ConfigDict, known: Callable[[], Mapping[str, Any]] = dict) -> tuple[Task, ConfigDict]:
    """With the empty settings that the data decides filled in: from the `known` ones, or else from the data."""
    task = make_task(config)
    if not (missing := [key for key in task.from_data if not config[key]]):
        return task, config
    given = known()
    config = with_overrides(config, {key: given.get(key) or task.from_data[key]() for key in missing})
    return make_task(config), config


def frozen_network(config: ConfigDict, name: str, own: Mapping[str, Any]) -> Frozen:
    """The one that the keys `name`.{weights,config,train_first} describe, on the same data and with `own` settings."""
    settings, root = config[name], config.data.root
    shared = {"data.root": root, "precision": config.precision}
    command = f"{COMMAND} " + shlex.join([f"--config={settings.config}", f"--config.data.root={root or 'PHOTOS'}"])
    return Frozen(
        load_config(settings.config, shared | dict(own)),
        settings.weights,
        "" if settings.get("train_first") else command,
    )


def _with_frozen_networks(task: Task, key: Array) -> Variables:
    return task.init(key) | {"frozen": {name: make_task(x.config).init(key) for name, x in task.frozen.items()}}


def _with_more_splits(config: ConfigDict, task: Task) -> Callable[[Variables], Evaluation]:
    """The further splits' scores and pictures are named `SPLIT/NAME`. `SPLIT/gap` is the metric less the first's."""
    tasks = [task, *(_built(with_overrides(config, {"data.split": split})) for split in config.data.more_splits)]
    try:
        first, *others = (own.evaluator() for own in tasks if own.evaluator)
    except NothingToScore as reason:  # Training would otherwise go on with no evaluation at all.
        raise UsageError(f"data.more_splits={config.data.more_splits} needs labels in each split. {reason}") from reason
    deciding, _, metric = task.metric.rpartition("/")

    def evaluate(variables: Variables) -> Evaluation:
        result = first(variables)
        for split, other in zip(config.data.more_splits, others, strict=True):
            more = other(variables)
            result.scores.update({f"{split}/{name}": value for name, value in more.scores.items()})
            result.scores[f"{split}/gap"] = more.scores[metric] - result.scores[metric]
            result = replace(result, baseline=more.baseline) if split == deciding else result
            result.pictures.update({f"{split}/{name}": picture for name, picture in more.pictures.items()})
        return result

    return evaluate
