"""Which data a model has been trained on, so that no score on it passes for one on held-out data.

`trained` is always the config of the run that made the weights, by dotted key. It is empty for foreign weights.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten, with_overrides
from jaxtrain.config.migrations import keep_old_behaviour
from jaxtrain.data.splits import SPLIT_RULE_KEYS, WHOLE
from jaxtrain.engine.task import Evaluation
from jaxtrain.storage.fingerprint import file_samples, shares_files

_PROVENANCE_KEYS = ("data.root", "data.fingerprint", "data.file_samples", "data.held_out_seen", "data.train_split")


def was_trained_on(root: str, trained: Mapping[str, Any]) -> bool:
    """Returns whether `root` holds the data that the weights were trained on, or a part or a copy of it."""
    if not (root and trained.get("data.root")):
        return False
    path = Path(root).expanduser()
    training_path = Path(trained["data.root"]).expanduser()
    if path.resolve() == training_path.resolve():
        return True
    if samples := trained["data.file_samples"] or file_samples(trained["data.root"]):
        return shares_files(root, samples)
    # A run of format 1 recorded no samples, so only the folder's name is left to go by once its data has moved.
    return path.resolve().name == training_path.name


def with_splits_of(config: ConfigDict, trained: Mapping[str, Any]) -> ConfigDict:
    """Splits the weights' own training data as their run did, and sets `data.held_out_seen` if the config does not."""
    split_rule = {key: trained[key] for key in SPLIT_RULE_KEYS if key in trained}
    config = keep_old_behaviour(config, split_rule)
    current = flatten(config)
    is_split_differently = any(current[key] != value for key, value in split_rule.items() if key in current)
    scores_training_split = config.data.split == trained.get("data.train_split")
    held_out_seen = trained["data.held_out_seen"] or is_split_differently or scores_training_split
    return with_overrides(config, {"data.held_out_seen": held_out_seen})


def for_evaluating(config: ConfigDict, trained: Mapping[str, Any]) -> ConfigDict:
    """Sets `data.trained_on` and `data.held_out_seen` for a command that uses trained weights on `data.root`."""
    if not config.data.root:
        return config
    trained_on = was_trained_on(config.data.root, trained)
    if trained_on:
        config = with_splits_of(config, trained)
    return with_overrides(config, {"data.trained_on": trained_on})


def for_exporting(config: ConfigDict, trained: Mapping[str, Any]) -> ConfigDict:
    """Makes the config name the data that the weights were trained on, whatever the exporting command named."""
    keys = flatten(config).keys() & trained.keys() & {*_PROVENANCE_KEYS, *SPLIT_RULE_KEYS}
    return with_overrides(config, {"data.root": ""} | {key: trained[key] for key in keys})


def mark_training_data(evaluation: Evaluation, data: ConfigDict) -> Evaluation:
    """Sets `on_training_data`, from the evaluator's own answer or else from the name of the split."""
    overlaps = evaluation.on_training_data
    if overlaps is None:
        overlaps = data.split in (data.get("train_split") or "train", WHOLE)
    return replace(evaluation, on_training_data=data.trained_on and (overlaps or data.held_out_seen))
