"""Starting a run: the networks that it needs first, and where its first variables come from."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten, with_overrides
from jaxtrain.config.migrations import keep_old_behaviour
from jaxtrain.engine import trainer as engine
from jaxtrain.engine.build import completed, make_task
from jaxtrain.engine.epochs import in_steps
from jaxtrain.engine.first_weights import first_weights_record, recorded_weights
from jaxtrain.engine.loop import Hook
from jaxtrain.engine.out_of_memory import explained_exhaustion
from jaxtrain.engine.parallel import data_parallel, multihost
from jaxtrain.engine.resume import check_settings_match, checked_fingerprint, starting_point_keys
from jaxtrain.engine.step.state import TrainState, random_keys
from jaxtrain.engine.task import Frozen, Task, Variables
from jaxtrain.errors import COMMAND, UsageError, some
from jaxtrain.paths import as_path
from jaxtrain.patterns import matches
from jaxtrain.runtime import releasing_compiler_memory, run_once
from jaxtrain.storage.run_record import RunRecord, SavedRun
from jaxtrain.storage.trust import allow_code
from jaxtrain.storage.workspace import Workspace
from jaxtrain.trees import named_leaves, with_leaves
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import Tensors, require_distinct_names, to_torch

log = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    workdir: str | Path,
    weights: str | Path | Weights | None = None,
    hooks: Sequence[Hook] = (),
    *,
    overwrite: bool = False,
) -> TrainState:
    """Trains in `workdir`, resuming the run that is there. A new run starts from `weights` if they are given.

    With `overwrite`, the run takes over a mirror that it last wrote to from another folder.
    """
    workdir, given = as_path(workdir), Weights(as_path(weights)) if isinstance(weights, str | Path) else weights
    make_task(config)  # A mistake in the settings shows before any file is read.
    with Workspace(workdir, config) as space:
        saved = _saved_run(space, overwrite)
        resumed = saved if saved and saved.steps else None
        first_weights = multihost.from_first(partial(first_weights_record, space.name, saved, given))
        chosen = None if resumed or not first_weights else given or recorded_weights(first_weights)
        task, config = _continuing(space, config, resumed) if resumed else _beginning(space, config, chosen)
        allow_code(config, workdir)
        if (resolved := in_steps(task, config)) is not config:
            task = make_task(resolved)
        if task.frozen and not (resumed or chosen):
            data_parallel.require_divisible(config.batch_size, config.accumulate, data_parallel.all_devices())
            _train_frozen_networks(task, workdir)

        def initial_variables() -> Variables:
            require_distinct_names(variables := _first_variables(task, config, workdir, chosen))
            return variables

        start = engine.Start(
            config, replace(space.new_record(saved), weights=first_weights), resumed, initial_variables
        )
        with explained_exhaustion(task, config, training=True), releasing_compiler_memory():
            return engine.train(task, resolved, space, start, hooks)


def _saved_run(space: Workspace, take_over_mirror: bool) -> SavedRun | None:
    """Only the first process may see the run folder, so it tells the others."""

    def as_json() -> list | None:
        saved = space.open(take_over_mirror)
        return [saved.config.to_dict(), asdict(saved.record), saved.steps] if saved else None

    found = multihost.from_first(as_json)
    return SavedRun(ConfigDict(found[0]), RunRecord(**found[1]), found[2]) if found else None


def _with_fingerprint(space: Workspace, config: ConfigDict, saved: ConfigDict | None) -> ConfigDict:
    fingerprint = multihost.from_first(partial(checked_fingerprint, space.name, saved, config.data))
    return with_overrides(config, {"data.fingerprint": fingerprint, "data.trained_on": True})


def _beginning(space: Workspace, config: ConfigDict, weights: Weights | None) -> tuple[Task, ConfigDict]:
    def model_settings() -> dict[str, Any]:
        """Taken from the weights, so that `model.pretrained` need no longer exist."""
        return {key: x for key, x in (weights.settings() if weights else {}).items() if key.startswith("model.")}

    return completed(_with_fingerprint(space, config, None), model_settings)


def _continuing(space: Workspace, config: ConfigDict, saved: SavedRun) -> tuple[Task, ConfigDict]:
    old = flatten(saved.config)
    config = keep_old_behaviour(_with_fingerprint(space, config, saved.config), old)
    left_empty = [key for key in starting_point_keys(make_task(config), config) if key in old and not config[key]]
    task, config = completed(with_overrides(config, {key: old[key] for key in left_empty}), lambda: old)
    check_settings_match(space.name, saved.config, task, config)
    return task, config


def _first_variables(task: Task, config: ConfigDict, workdir: Path, weights: Weights | None) -> Variables:
    def drawn_except(given: Variables) -> Variables:
        # Replaced inside the program, so that nothing is drawn for the part that is given.
        return run_once(lambda x: with_leaves(task.init(random_keys(config.seed)["init"]), x), named_leaves(given))

    if weights:
        if changed := trained_otherwise(task, config, weights):
            log.warning("%s To draw layers anew, name them in leave_out.", changed)
        named = {name: _frozen_variables(name, x, workdir) for name, x in task.frozen.items() if x.weights}
        partly = replace(
            task,
            adapt_tensors=lambda x: _without(config.leave_out, task.adapt_tensors(x)) | to_torch({"frozen": named}),
        )
        loaded, _ = load_variables(partly, weights, [*task.replaceable_tensors, *config.leave_out])
        return loaded if "params" in loaded else drawn_except(loaded)
    if config.follows:
        log.warning(
            "This stage is meant to start from an earlier one's weights, and NONE WERE GIVEN. First run\n"
            "    %s --config=%s --config.data.root=DATA --workdir=runs/earlier\n"
            "and then add --weights=runs/earlier to this command, with a new --workdir.",
            COMMAND,
            config.follows,
        )
    frozen = {name: _frozen_variables(name, network, workdir) for name, network in task.frozen.items()}
    return task.prepare(drawn_except(task.pretrained(engine.variable_shapes(task)) | {"frozen": frozen}))


def _without(patterns: Sequence[str], tensors: Tensors) -> Tensors:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in tensors):
            raise UsageError(f"leave_out has {pattern!r}, which matches none of the tensors: {some(tensors)}.")
    return {name: x for name, x in tensors.items() if not matches(name, patterns)}


def trained_otherwise(task: Task, config: ConfigDict, weights: Weights) -> str:
    """A sentence with the settings that the weights depend on, if this config has others."""
    given = {key: value for key, value in flatten(config).items() if matches(key, task.weights_depend_on)}
    saved = weights.settings() if given else {}
    differences = "; ".join(f"{key}={saved[key]}, not {x}" for key, x in given.items() if saved.get(key, x) != x)
    return differences and f"{weights.path} was trained with {differences}."


def _train_frozen_networks(task: Task, workdir: Path) -> None:
    """Those whose weights were not given. Each is a run of its own, which resumes like any other."""
    for name, network in task.frozen.items():
        if network.weights:
            _frozen_variables(name, network, workdir)  # A mistake here shows before the others train.
        elif network.command:
            raise UsageError(
                f"This preset needs a trained {name} network, and {name}.weights is empty. First run\n"
                f"    {network.command} --workdir=runs/{name}\n"
                f"and then add --config.{name}.weights=runs/{name} to this command."
            )
    for name, network in task.frozen.items():
        if not network.weights:
            log.info("First, the %s.", name)
            train(network.config, workdir / name)


def _frozen_variables(name: str, network: Frozen, workdir: Path) -> Variables:
    task, weights = make_task(network.config), Weights(as_path(network.weights or workdir / name))
    settings = weights.settings()
    if changed := trained_otherwise(task, network.config, weights):
        raise UsageError(f"The {name} network does not fit this config: {changed}")
    for key in task.from_data:
        if settings.get(key, network.config[key]) != network.config[key]:
            raise UsageError(
                f"The {name} in {weights.path} has {key}={settings[key]}, and this run {network.config[key]}."
            )
    return load_variables(task, weights)[0]


def load_variables(task: Task, weights: Weights, replaceable: Collection[str] = ()) -> tuple[Variables, str]:
    return weights.load(engine.variable_shapes(task), task.optional_tensors, replaceable, task.adapt_tensors)
