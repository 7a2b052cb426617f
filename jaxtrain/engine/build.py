"""From a config to its task."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.checks import check_settings
from jaxtrain.config.loading import load_config, load_function, shipped_recipe, with_overrides
from jaxtrain.data.loader import Source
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
    if shipped_recipe(config.task) and not config.data.root:
        task = _tied_to_generated_data(task)
    for name in config.extend:
        task = load_function("extend", name)(task, config)
    task = _following_the_source(task)
    task = replace(task, metric=split + slash + task.metric)
    return replace(task, init=partial(_with_frozen_networks, task)) if task.frozen else task


@dataclass
class _GeneratedSource:
    """Opens a shipped recipe's generated training data, and notes that it did."""

    open: Callable[[], Source]
    was_opened: bool = False

    def __call__(self) -> Source:
        self.was_opened = True
        return self.open()


@dataclass
class _GeneratedEvaluator:
    """Opens the evaluator of generated data, unless the task has come to train on something else."""

    open: Callable[[], Callable[[Variables], Evaluation]]
    generated: _GeneratedSource
    trained_on: Callable[[], Source]

    def __call__(self) -> Callable[[Variables], Evaluation]:
        if self.trained_on is not self.generated:
            self.trained_on()  # A user's source may wrap the generated one.
            if not self.generated.was_opened:
                raise NothingToScore(
                    "The task trains on a source of your own, and its evaluator would score generated data. "
                    "Give it an evaluator too, or set data.root to held-out data."
                )
        return self.open()


def _tied_to_generated_data(task: Task) -> Task:
    source = _GeneratedSource(task.source)
    evaluator, final_test = (x and _GeneratedEvaluator(x, source, source) for x in (task.evaluator, task.final_test))
    return replace(task, source=source, evaluator=evaluator, final_test=final_test)


def _following_the_source(task: Task) -> Task:
    evaluator, final_test = (
        replace(x, trained_on=task.source) if isinstance(x, _GeneratedEvaluator) else x
        for x in (task.evaluator, task.final_test)
    )
    return replace(task, evaluator=evaluator, final_test=final_test)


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
