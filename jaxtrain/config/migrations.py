"""Brings the config of a saved run or export up to today's keys."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.defaults import base_config
from jaxtrain.config.loading import flatten, load_config, shipped_recipe, with_overrides
from jaxtrain.patterns import matches

log = logging.getLogger(__name__)

# Every key added since format 1, with the value that keeps the behaviour of a run saved without it.
# The section "" holds the engine's keys, and the others those of one recipe.
ADDED_KEYS: dict[str, dict[str, Any]] = {
    "": {
        "data.fingerprint": "",
        "data.file_samples": "",
        "data.held_out_seen": False,
        "data.trained_on": True,
        "data.split_version": 1,
    },
    "classify": {"data.val_share": 0.0, "data.cached_gb": 4.0},
    "detect": {"data.val_share": 0.0},
    "invert": {"data.val_share": 0.0, "data.cached_gb": 4.0},
    "speech": {"data.val_share": 0.0},
    "superres": {"data.floor": 0.0, "data.clip": True},
    "track": {"data.val_share": 0.0},
    "vos": {"data.val_share": 0.0, "data.cached_gb": 0.75},
}
# Sections whose keys each config chooses for itself, so an absent one is not a newer one.
_OPEN_SECTIONS = ("optimizer.groups.*", "*.overrides.*")


@cache
def _defaults(recipe: str) -> dict[str, Any]:
    values = flatten(load_config(recipe) if recipe else base_config())
    return {key: value for key, value in values.items() if not matches(key, _OPEN_SECTIONS)}


def _added_keys(recipe: str) -> dict[str, Any]:
    return ADDED_KEYS[""] | ADDED_KEYS.get(recipe, {})


def migrate_config(saved: Mapping[str, Any]) -> ConfigDict:
    """Returns a saved config with the keys that it lacks. Those missing from `ADDED_KEYS` take their defaults."""
    config = ConfigDict(saved)
    recipe = shipped_recipe(saved["task"])
    for key, value in (_defaults(recipe) | _added_keys(recipe)).items():
        *path, name = key.split(".")
        section = config
        for part in path:
            if part not in section:
                section[part] = {}
            section = section[part]
        if name not in section:
            section[name] = value
    return config


def keep_old_behaviour(config: ConfigDict, saved: Mapping[str, Any]) -> ConfigDict:
    """Gives newer keys that `config` leaves at their defaults the migrated values of a run (`saved`, by dotted key).

    This lets the command that started a run in an earlier release resume it.
    """
    recipe = shipped_recipe(config.task)
    current = flatten(config)
    inherited = {
        key: old_value
        for key, old_value in _added_keys(recipe).items()
        if saved.get(key) == old_value and current.get(key) == _defaults(recipe)[key]
    }
    for key, old_value in inherited.items():
        if old_value != current[key]:
            log.info("%s stays %s, as in the earlier run.", key, old_value)
    return with_overrides(config, inherited)
