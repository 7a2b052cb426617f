"""The one place where a config becomes a resolved config and a task."""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.checks import check_settings
from jaxtrain.config.code import load_function
from jaxtrain.config.defaults import IN_EPOCHS
from jaxtrain.config.loading import load_config, with_overrides
from jaxtrain.data.loader import Loader
from jaxtrain.engine import generated_data
from jaxtrain.engine.splits import MakeTask, evaluate_more_splits, require_deciding_split
from jaxtrain.engine.task import Frozen, Task
from jaxtrain.errors import COMMAND, UsageError
from jaxtrain.trees import Variables

_GIVEN_IN_PYTHON = "given in Python"
_given_task: ContextVar[MakeTask | None] = ContextVar("given_task", default=None)


class Built(NamedTuple):
    """A task, and the config that it was built from."""

    task: Task
    config: ConfigDict


def make_task(config: ConfigDict) -> Task:
    """Builds the task that a config names, ready to train.

    This opens the training data if the config leaves settings to it, such as the names of the classes.

    Args:
      config: a config from `load_config`.

    Returns:
      The task of `resolve_config(config)`.

    Example:
      >>> import jax, jaxtrain
      >>> task = jaxtrain.make_task(jaxtrain.load_config("classify:smoke"))
      >>> jax.eval_shape(task.init, jax.random.key(0))["params"]["fc"]["bias"].shape
      (10,)
    """
    return build_for_training(config).task


def resolve_config(config: ConfigDict) -> ConfigDict:
    """Returns the config that a run would train with and save.

    This opens the training data if the config leaves settings to it, or gives durations in epochs.

    Args:
      config: a config from `load_config`.

    Returns:
      A config with the keys of `Task.from_data` filled in, and with its durations in epochs also given in steps.

    Example:
      >>> import jaxtrain
      >>> config = jaxtrain.load_config("classify:smoke", {"epochs": 2.0, "steps_per_epoch": 50.0})
      >>> jaxtrain.resolve_config(config).steps
      100
    """
    return build_for_training(config).config


def build(config: ConfigDict, known_settings: Callable[[], Mapping[str, Any]] = dict) -> Built:
    """Fills in the empty settings of `Task.from_data`, from `known_settings` (by dotted key) or else from the data."""
    task = unresolved_task(config)
    missing = [key for key in task.from_data if not config[key]]
    if not missing:
        return Built(task, config)
    known = known_settings()
    config = with_overrides(config, {key: known.get(key) or task.from_data[key]() for key in missing})
    return Built(unresolved_task(config), config)


def build_for_training(config: ConfigDict, known_settings: Callable[[], Mapping[str, Any]] = dict) -> Built:
    """Calls `build`, and also converts durations from epochs to steps, which opens the data to count it."""
    task, config = build(config, known_settings)
    in_epochs = {key: config[epochs_key] for key, epochs_key in IN_EPOCHS.items() if config[epochs_key]}
    if not (in_epochs or config.schedule.per_epoch or config.weighting.name != "none"):
        return Built(task, config)
    steps_per_epoch = config.steps_per_epoch or make_loader(task, config).steps_per_epoch
    in_steps = {key: max(1, math.ceil(epochs * steps_per_epoch - 1e-9)) for key, epochs in in_epochs.items()}
    config = ConfigDict(config.to_dict())
    config.update_from_flattened_dict(in_steps | {"steps_per_epoch": float(steps_per_epoch)})
    return Built(unresolved_task(config.lock()), config)


def unresolved_task(config: ConfigDict) -> Task:
    """Checks the config and builds its task as the config stands. This reads no data."""
    check_settings(config)
    task = _extended_task(config)
    require_deciding_split(task.metric, config.data.more_splits)
    if config.data.more_splits and task.evaluator:
        task = replace(task, evaluator=partial(_open_all_splits, config, task))
    return task


@contextmanager
def given_task(config: ConfigDict, task: Task | MakeTask | None) -> Iterator[ConfigDict]:
    """Yields a config that stands for `task` inside the block. With None, the config keeps its own."""
    if task is None:
        yield config
        return
    if isinstance(task, Task) and (config.epochs or (config.schedule.per_epoch and not config.steps_per_epoch)):
        raise UsageError("A finished Task cannot follow a length in epochs. Set steps, or pass its function instead.")
    token = _given_task.set((lambda config: task) if isinstance(task, Task) else task)
    try:
        yield with_overrides(config, {"task": _GIVEN_IN_PYTHON})
    finally:
        _given_task.reset(token)


def _task_function(config: ConfigDict) -> MakeTask:
    if config.task != _GIVEN_IN_PYTHON:
        return load_function("task", config.task)
    if function := _given_task.get():
        return function
    raise UsageError(
        "This run's task was given in Python, and is not saved. Pass it again as `task=`, or use its weights with "
        "--config=FILE.py --weights=RUN."
    )


def _extended_task(config: ConfigDict) -> Task:
    """Calls the config's `task` function and then each of its `extend` functions."""
    task = _task_function(config)(config)
    for name in config.extend:
        task = load_function("extend", name)(task, config)
    task = generated_data.note_final_source(task)
    return replace(task, init=partial(_init_with_frozen_networks, task)) if task.frozen else task


def _open_all_splits(config: ConfigDict, task: Task) -> Callable:
    others = {split: _extended_task(with_overrides(config, {"data.split": split})) for split in config.data.more_splits}
    return evaluate_more_splits(task, others)


def _init_with_frozen_networks(task: Task, key: Array) -> Variables:
    frozen = {name: unresolved_task(network.config).init(key) for name, network in task.frozen.items()}
    return task.init(key) | {"frozen": frozen}


def frozen_network(config: ConfigDict, name: str, overrides: Mapping[str, Any]) -> Frozen:
    """Describes the network in the config's section `name`, which has `weights`, `config` and maybe `train_first`."""
    section = config[name]
    root = config.data.root
    inner_config = load_config(section.config, {"data.root": root, "precision": config.precision, **overrides})
    if section.get("train_first"):
        return Frozen(inner_config, section.weights)
    flags = [f"--config={section.config}", f"--config.data.root={root or 'PHOTOS'}"]
    return Frozen(inner_config, section.weights, command=f"{COMMAND} {shlex.join(flags)}")


def make_loader(task: Task, config: ConfigDict) -> Loader:
    """Returns a loader that works in threads. Training adds worker processes to it."""
    return Loader(task.source, config.seed, config.batch_size, config.data.threads, drop_last=config.data.drop_last)
