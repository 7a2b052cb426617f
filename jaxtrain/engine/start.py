"""Decides how a command starts: as a new run or as a resumed one, with which config, and from which weights."""

import logging
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten, with_overrides
from jaxtrain.config.migrations import keep_old_behaviour
from jaxtrain.engine import resume, seen_data
from jaxtrain.engine.build import Built, build_for_training, unresolved_task
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Task
from jaxtrain.errors import UsageError
from jaxtrain.paths import absolute, as_path
from jaxtrain.storage.fingerprint import file_samples
from jaxtrain.storage.run_record import RunRecord, SavedRun
from jaxtrain.storage.workspace import Workspace
from jaxtrain.weights.selection import Weights

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """How a training command starts."""

    task: Task
    config: ConfigDict  # The resolved config, which the run trains with and saves.
    record: RunRecord
    resumed: SavedRun | None  # The run that goes on, if it has a checkpoint.
    weights: Weights | None  # What a run without a checkpoint starts from.


def plan_start(workspace: Workspace, config: ConfigDict, weights: Weights | None, take_over_mirror: bool) -> Start:
    """Compares the command with the run that is in its folder, and refuses one that would pass for another."""
    saved = _open_saved_run(workspace, take_over_mirror)
    resumed = saved if saved and saved.steps else None
    weights_record = multihost.from_first(partial(_weights_record, workspace.name, saved, weights))
    record = replace(workspace.new_record(saved), weights=weights_record)

    config = with_overrides(config, multihost.from_first(partial(_data_record, workspace, resumed, config.data)))
    if resumed:
        return Start(*_build_resumed(workspace.name, config, resumed.config), record, resumed, weights=None)
    if weights_record and not weights:
        weights = _recorded_weights(weights_record)
    trained = multihost.from_first(weights.settings) if weights else {}
    if multihost.from_first(partial(seen_data.was_trained_on, config.data.root, trained)):
        config = seen_data.with_splits_of(config, trained)
    # Taking these from the weights means that the files they were first read from need no longer exist.
    model_settings = {key: value for key, value in trained.items() if key.startswith("model.")}
    return Start(*build_for_training(config, lambda: model_settings), record, None, weights)


def _data_record(workspace: Workspace, resumed: SavedRun | None, data: ConfigDict) -> dict[str, Any]:
    """Returns the settings in which a run records its data."""
    fingerprint = resume.checked_fingerprint(workspace.name, resumed.config if resumed else None, data)
    saved_data = resumed.config.data if resumed else None
    if saved_data and saved_data.fingerprint == fingerprint:
        samples = saved_data.file_samples
        held_out_seen = saved_data.held_out_seen
    else:
        samples = file_samples(data.root) if data.root else ""
        held_out_seen = False
        if saved_data:
            # Data that was too small to split may have grown, and then a part of what was trained on is held out.
            was_not_split = workspace.folder.read_summary().get("on_training_data", False)
            held_out_seen = saved_data.held_out_seen or was_not_split
    return {
        "data.fingerprint": fingerprint,
        "data.file_samples": samples,
        "data.trained_on": True,
        "data.held_out_seen": bool(held_out_seen),
    }


def _open_saved_run(workspace: Workspace, take_over_mirror: bool) -> SavedRun | None:
    """Opens the run folder in the first process, which alone is sure to see it, and tells the others what it holds."""

    def open_as_json() -> tuple[dict, dict, list[int]] | None:
        saved = workspace.open(take_over_mirror)
        return (saved.config.to_dict(), asdict(saved.record), saved.steps) if saved else None

    received = multihost.from_first(open_as_json)
    if received is None:
        return None
    config, record, steps = received
    return SavedRun(ConfigDict(config), RunRecord(**record), steps)


def _build_resumed(folder: str, config: ConfigDict, old_config: ConfigDict) -> Built:
    """Builds a resumed run's task. Empty settings that only matter at a run's start take their saved values."""
    old = flatten(old_config)
    config = keep_old_behaviour(config, old)
    inherited = ["steps_per_epoch", *resume.first_weights_keys(unresolved_task(config), config)]
    config = with_overrides(config, {key: old[key] for key in inherited if key in old and not config[key]})
    built = build_for_training(config, lambda: old)
    # Format 1 saved steps_per_epoch unresolved, so the given value is what can be compared.
    comparable = with_overrides(built.config, {"steps_per_epoch": config.steps_per_epoch})
    resume.check_settings_match(folder, old_config, built.task, comparable)
    return built


def _recorded_weights(record: dict[str, Any]) -> Weights:
    return Weights(as_path(record["path"]), record["checkpoint"], record["ema"])


def _weights_record(folder: str, saved: SavedRun | None, weights: Weights | None) -> dict[str, Any] | None:
    """Returns the value of `RunRecord.weights` for a run that is started or resumed with these `--weights`."""
    recorded = saved.record.weights if saved else None
    if saved and saved.steps:
        if weights:
            _require_same_weights(folder, recorded, weights)
        return recorded
    if weights:
        return {
            "path": str(absolute(weights.path)),
            "checkpoint": weights.checkpoint,
            "ema": weights.ema,
            "sha256": weights.sha256(),
        }
    if recorded and not _matches_record(_recorded_weights(recorded), recorded):
        raise UsageError(
            f"{folder} has no checkpoint yet, and the weights that it started from are no longer in "
            f"{recorded['path']}. Pass --weights, or choose another --workdir to start without."
        )
    return recorded or {}


def _matches_record(weights: Weights, recorded: dict[str, Any]) -> bool:
    return weights.path.exists() and weights.sha256() == recorded["sha256"]


def _require_same_weights(folder: str, recorded: dict[str, Any] | None, weights: Weights) -> None:
    """Refuses to resume with `--weights` other than those that the run started from, since they would be ignored."""
    if recorded is None:
        log.warning("%s resumes from its checkpoint. It is too old to say whether it started from --weights.", folder)
        return
    if recorded and str(absolute(weights.path)) == recorded["path"] and not weights.path.exists():
        return  # The same command still resumes after its initial weights were deleted.
    if not (recorded and _matches_record(weights, recorded)):
        start = f"from other weights, which were then in {recorded['path']}" if recorded else "without --weights"
        raise UsageError(
            f"{folder} holds a run that started {start}. To start from {weights.path}, choose another --workdir. "
            "To resume this run, leave out --weights."
        )
