"""Which data a model has been trained on, so that no score on it passes for one on held-out data.

`trained` is always the config of the run that made the weights, by dotted key. It is empty for others' weights.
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
    if not (root and trained.get("data.root")):
        return False
    given, original = Path(root).expanduser(), Path(trained["data.root"]).expanduser()
    if given.resolve() == original.resolve():
        return True
    if samples := trained["data.file_samples"] or file_samples(trained["data.root"]):
        return shares_files(root, samples)
    return given.resolve().name == original.name  # A run of format 1, whose data has moved.


def with_splits_of(config: ConfigDict, trained: Mapping[str, Any]) -> ConfigDict:
    """For the data that the weights were trained on: divides it as their run did, or else notes that it does not."""
    config = keep_old_behaviour(config, {key: trained[key] for key in SPLIT_RULE_KEYS if key in trained})
    given = flatten(config)
    divided_otherwise = any(given[key] != trained[key] for key in SPLIT_RULE_KEYS if key in given and key in trained)
    seen = trained["data.held_out_seen"] or divided_otherwise or config.data.split == trained.get("data.train_split")
    return with_overrides(config, {"data.held_out_seen": seen})


def for_evaluating(config: ConfigDict, trained: Mapping[str, Any]) -> ConfigDict:
    """Sets `data.trained_on` and `data.held_out_seen` for a command that uses trained weights on `data.root`."""
    if not config.data.root:
        return config
    trained_on = was_trained_on(config.data.root, trained)
    config = with_splits_of(config, trained) if trained_on else config
    return with_overrides(config, {"data.trained_on": trained_on})


def for_exporting(config: ConfigDict, trained: Mapping[str, Any]) -> ConfigDict:
    """Makes the config name the data that the weights were trained on, whatever the exporting command named."""
    keys = flatten(config).keys() & trained.keys() & {*_PROVENANCE_KEYS, *SPLIT_RULE_KEYS}
    return with_overrides(config, {"data.root": ""} | {key: trained[key] for key in keys})


def mark_training_data(evaluation: Evaluation, data: ConfigDict) -> Evaluation:
    """Settles `on_training_data`, which an evaluator may leave to the name of the split."""
    overlaps = evaluation.on_training_data
    if overlaps is None:
        overlaps = data.split in (data.get("train_split") or "train", WHOLE)
    return replace(evaluation, on_training_data=data.trained_on and (overlaps or data.held_out_seen))
