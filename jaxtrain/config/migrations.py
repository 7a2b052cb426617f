"""Brings the config of a saved run or export up to today's keys."""

import logging
import runpy
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.defaults import base_config
from jaxtrain.config.loading import flatten, load_config, shipped_configs, shipped_recipe, with_overrides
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
        "schedule.final_ratio": 0.0,
        "log_to": [],
        "published_at": "",
    },
    "classify": {"data.val_share": 0.0, "model.probe": False, "test.top_k": 3, "data.cached_gb": 4.0},
    "detect": {"data.val_share": 0.0, "model.backbone": "", "augment.vertical_flip": 0.0, "test.flip": False},
    "invert": {"data.val_share": 0.0, "data.cached_gb": 4.0},
    "speech": {"data.val_share": 0.0},
    "superres": {"data.floor": 0.0, "data.clip": True},
    "track": {"data.val_share": 0.0, "model.backbone": "", "model.history.sharpness": 0.0},
    "vos": {
        "data.val_share": 0.0,
        "data.cached_gb": 0.75,
        "model.matching": False,
        "model.block": "",
        "data.videos": "",
        "data.zoom": 1.0,
        "data.drift": 0.0,
        "test.max_zoom": 1.0,
        "test.background_bias": 0.0,
        # These do not affect training, so an old run gets their defaults.
        "predict.formats": ["masks", "overlay"],
        "predict.backward": True,
        "label.every": 1,
        "label.objects": 5,
        "label.extra_objects": 0,
        "label.area": [0.002, 0.3],
        "label.confidence": 0.7,
        "label.max_doubt": 0.3,
        "prompter.config": "vos:sam2_tiny",
        "prompter.weights": "",
    },
}
# Sections whose keys each config chooses for itself, so an absent one is not a newer one.
_OPEN_SECTIONS = ("optimizer.groups.*", "*.overrides.*")


def _defaults_for(config: ConfigDict) -> dict[str, Any]:
    """Returns the defaults of the keys that `config` should have. In some recipes these depend on the kind of model."""
    recipe = shipped_recipe(config.task)
    return _defaults(f"{recipe}:{_preset_chooser(recipe)(config)}" if recipe else "")


@cache
def _preset_chooser(recipe: str) -> Callable[[ConfigDict], str]:
    return runpy.run_path(str(shipped_configs()[recipe])).get("preset_with_keys_of", lambda config: "")


@cache
def _defaults(spec: str) -> dict[str, Any]:
    values = flatten(load_config(spec) if spec else base_config())
    return {key: value for key, value in values.items() if not matches(key, _OPEN_SECTIONS)}


def _added_keys(config: ConfigDict) -> dict[str, Any]:
    added = ADDED_KEYS[""] | ADDED_KEYS.get(shipped_recipe(config.task), {})
    defaults = _defaults_for(config)
    return {key: value for key, value in added.items() if key in defaults}


def migrate_config(saved: Mapping[str, Any]) -> ConfigDict:
    """Returns a saved config with the keys that it lacks. Those missing from `ADDED_KEYS` take their defaults."""
    config = ConfigDict(saved)
    for key, value in (_defaults_for(config) | _added_keys(config)).items():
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
    defaults = _defaults_for(config)
    current = flatten(config)
    inherited = {
        key: old_value
        for key, old_value in _added_keys(config).items()
        if saved.get(key) == old_value and current.get(key) == defaults[key]
    }
    for key, old_value in inherited.items():
        if old_value != current[key]:
            log.info("%s stays %s, as in the earlier run.", key, old_value)
    return with_overrides(config, inherited)
