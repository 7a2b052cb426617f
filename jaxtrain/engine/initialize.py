"""A task's variables: loaded from weights, or made for a new run."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten, load_config, with_overrides
from jaxtrain.engine.build import Built, build, unresolved_task
from jaxtrain.engine.step.state import random_keys
from jaxtrain.engine.task import Frozen, PublishedWeights, Task
from jaxtrain.errors import COMMAND, UsageError, join_first_few
from jaxtrain.paths import as_path
from jaxtrain.patterns import matches
from jaxtrain.runtime import release_free_memory, run_once
from jaxtrain.storage import trust
from jaxtrain.storage.run_folder import RunFolder
from jaxtrain.trees import Tensors, Variables, named_leaves, with_leaves
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import require_distinct_names, to_torch

log = logging.getLogger(__name__)


def variable_shapes(task: Task) -> Variables:
    """Traces `task.init` without compiling it. JAX keeps the trace for later calls."""
    return jax.eval_shape(task.init, jax.eval_shape(jax.random.key, 0))


def load_variables(task: Task, weights: Weights | None, replaceable: Collection[str] = ()) -> tuple[Variables, str]:
    """Returns the task's variables from `weights`, or else its published ones, and says where they came from."""
    if weights:
        return weights.load(variable_shapes(task), task.optional_tensors, replaceable, task.adapt_tensors)
    published = _require_published(task)
    log.info("Weights: %s.", published.name)
    return published.load(variable_shapes(task)), published.name


def load_for_inference(task: Task, weights: Weights | None) -> tuple[Variables, str]:
    """Calls `load_variables`, moves the variables to the device, and frees the copies that loading made."""
    variables, origin = load_variables(task, weights)
    variables = jax.block_until_ready(jax.device_put(variables))
    release_free_memory()
    return variables, origin


def _published_note(config: ConfigDict) -> str:
    return f" The original's authors publish weights at {config.published_at}." if config.published_at else ""


def _require_published(task: Task, note: str = "") -> PublishedWeights:
    if not isinstance(task.pretrained, PublishedWeights):
        raise UsageError(f"There are no weights for this config. Pass --weights or a trained run's --workdir.{note}")
    return task.pretrained


def choose_model(
    weights: str | Path | Weights, config: str | ConfigDict, overrides: Mapping[str, Any], allow_code: bool
) -> tuple[ConfigDict, Weights | None]:
    """Returns the config and the weights that a Python call names. None stands for the config's published weights."""
    source = weights if isinstance(weights, Weights) else Weights(as_path(weights)) if weights else None
    if isinstance(config, ConfigDict):
        return with_overrides(config, overrides), source
    if config:
        return load_config(config, overrides), source
    if source is None:
        raise UsageError('Name trained weights, or a config that has published ones, such as config="vos:sam2_tiny".')
    run = RunFolder.of_weights(source.path)
    saved = with_overrides(run.read_config(), overrides)
    trust.check_code(saved, run.path, named_by_user=overrides, agreed=allow_code)
    return saved, source


def build_for_weights(config: ConfigDict, weights: Weights | None) -> Built:
    """Builds a task that uses trained weights, and refuses settings that would make their results wrong."""
    if weights is None:
        _require_published(unresolved_task(config), _published_note(config))
        return build(config)
    task, config = build(config, weights.settings)
    if mismatch := describe_config_mismatch(task, config, weights):
        raise UsageError(f"{mismatch} Its results would be wrong, so give the same values.")
    return Built(task, config)


def describe_config_mismatch(task: Task, config: ConfigDict, weights: Weights) -> str:
    """Returns a sentence naming the keys of `Task.weights_depend_on` that differ from the weights' own, if any."""
    current = {key: value for key, value in flatten(config).items() if matches(key, task.weights_depend_on)}
    saved = weights.settings() if current else {}
    differences = [
        f"{key}={saved[key]}, not {value}" for key, value in current.items() if key in saved and saved[key] != value
    ]
    return f"{weights.path} was trained with {'; '.join(differences)}." if differences else ""


def initial_variables(task: Task, config: ConfigDict, workdir: Path, weights: Weights | None) -> Variables:
    """Returns a new run's variables: from `weights` if given, and otherwise pretrained or random."""
    variables = _from_weights(task, config, workdir, weights) if weights else _from_scratch(task, config, workdir)
    require_distinct_names(variables)
    return variables


def _from_weights(task: Task, config: ConfigDict, workdir: Path, weights: Weights) -> Variables:
    if mismatch := describe_config_mismatch(task, config, weights):
        log.warning("%s To initialise layers anew, name them in leave_out.", mismatch)
    frozen = {
        name: frozen_variables(name, network, workdir) for name, network in task.frozen.items() if network.weights
    }

    def adapt_tensors(tensors: Tensors) -> Tensors:
        return _leave_out(config.leave_out, task.adapt_tensors(tensors)) | to_torch({"frozen": frozen})

    replaceable = [*task.replaceable_tensors, *config.leave_out]
    loaded, _ = load_variables(replace(task, adapt_tensors=adapt_tensors), weights, replaceable)
    is_complete = "params" in loaded  # An incomplete set comes flat, by dotted name.
    variables = loaded if is_complete else _init_missing(task, config.seed, loaded)
    return task.prepare(variables) if task.prepare_given_weights else variables


def _from_scratch(task: Task, config: ConfigDict, workdir: Path) -> Variables:
    if config.follows:
        log.warning(
            "This stage is meant to start from an earlier one's weights, and NONE WERE GIVEN. First run\n"
            "    %s --config=%s --config.data.root=DATA --workdir=runs/earlier\n"
            "and then add --weights=runs/earlier to this command, with a new --workdir.%s",
            COMMAND,
            config.follows,
            _published_note(config),
        )
    frozen = {name: frozen_variables(name, network, workdir) for name, network in task.frozen.items()}
    pretrained = task.pretrained(variable_shapes(task)) | {"frozen": frozen}
    return task.prepare(_init_missing(task, config.seed, pretrained))


def _init_missing(task: Task, seed: int, loaded: Variables) -> Variables:
    """Returns all of the task's variables: the `loaded` ones, and random values for the rest."""

    # The substitution is inside the compiled program, so that no random numbers are made for the loaded variables.
    def init(seed: int, loaded_leaves: Variables) -> Variables:
        return with_leaves(task.init(random_keys(seed)["init"]), loaded_leaves)

    return run_once(init, seed, named_leaves(loaded))


def _leave_out(patterns: Sequence[str], tensors: Tensors) -> Tensors:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in tensors):
            raise UsageError(
                f"leave_out has {pattern!r}, which matches none of the tensors: {join_first_few(tensors)}."
            )
    return {name: tensor for name, tensor in tensors.items() if not matches(name, patterns)}


def frozen_variables(name: str, network: Frozen, workdir: Path) -> Variables:
    """Loads a frozen network from its own weights, or else from the run inside `workdir` that trained it."""
    task = unresolved_task(network.config)
    weights = Weights(as_path(network.weights or workdir / name))
    settings = weights.settings()
    if mismatch := describe_config_mismatch(task, network.config, weights):
        raise UsageError(f"The {name} network does not fit this config: {mismatch}")
    for key in task.from_data:
        if settings.get(key, network.config[key]) != network.config[key]:
            raise UsageError(
                f"The {name} in {weights.path} has {key}={settings[key]}, and this run {network.config[key]}."
            )
    variables, _ = load_variables(task, weights)
    return variables


def check_patterns(config: ConfigDict, variables: Variables) -> None:
    """Refuses a list of patterns that matches no variable, which is a typing mistake."""
    full_names = named_leaves(variables)
    names_in_collection = [name.partition(".")[2] for name in full_names]
    for key, names in (
        ("optimizer.frozen", names_in_collection),
        ("optimizer.clip_only", names_in_collection),
        ("ema.match", full_names),
    ):
        if config[key] and names and not any(matches(name, config[key]) for name in names):
            raise UsageError(
                f"{key}={config[key]} matches no variable. A pattern must fit a whole name: {join_first_few(names)}."
            )
