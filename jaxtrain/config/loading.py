"""Configs: loading by file or name, overrides, and the functions that they name."""

import math
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.defaults import ALTERNATIVES, base_config
from jaxtrain.errors import UsageError, require_choice, unknown


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, ConfigDict | Mapping) else {prefix + key: value}
    return flat


def choose_presets(presets: str, **kinds: Collection[str]) -> list[str]:
    """From comma-separated names in any order, the one chosen of each kind, or "" where none is."""
    names = [name.strip() for name in presets.split(",") if name.strip()]
    for name in names:
        require_choice("preset", name, [valid for kind in kinds.values() for valid in kind])
    chosen = {kind: [name for name in dict.fromkeys(names) if name in valid] for kind, valid in kinds.items()}
    for kind, rivals in chosen.items():
        if len(rivals) > 1:
            raise UsageError(f"The presets {' and '.join(rivals)} each name a {kind}. Choose one.")
    return [rivals[0] if rivals else "" for rivals in chosen.values()]


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]  # The wheel holds configs/ inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def shipped_recipe(task: str) -> str:
    """Returns the name of the shipped recipe that a config's `task` names, or "" if it is a user's own."""
    return next((name for name in shipped_configs() if task == f"jaxtrain.recipes.{name}.task:make_task"), "")


def config_file(spec: str) -> Path:
    source = spec.partition(":")[0]
    path = Path(source)
    if not source.endswith(".py"):
        require_choice("config", source, shipped_configs())
        path = shipped_configs()[source]
    if not path.is_file():
        raise UsageError(f"There is no config file {path}. Shipped configs: {', '.join(shipped_configs())}.")
    return path


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config that `FILE.py[:presets]` or `NAME[:presets]` names, with `overrides` by dotted key."""
    path, presets = config_file(spec), spec.partition(":")[2]
    get_config = runpy.run_path(str(path.resolve())).get("get_config")
    if get_config is None:
        raise UsageError(f"{path} is not a config: it defines no get_config(preset).")
    return with_overrides(get_config(presets), overrides or {})


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A locked copy with the given keys set. Text is read as the type that the key holds."""
    config, current = ConfigDict(config.to_dict()), flatten(config)
    for key, value in overrides.items():
        if key not in current:
            raise unknown("config key", key, current)
        # An empty list does not show the type of its items.
        like = flatten(base_config()).get(key, []) if current[key] == [] else current[key]
        config.update_from_flattened_dict({key: _parse(key, value, like) if isinstance(value, str) else value})
    for pair in ALTERNATIVES.items():
        if all(key in overrides and config[key] for key in pair):
            raise UsageError(f"{' and '.join(f'{key}={config[key]}' for key in pair)} say the same thing. Set one.")
        if pair[0] in overrides and pair[1] not in overrides:
            config.update_from_flattened_dict({pair[1]: 0.0})
    if "eval_every" in overrides and "eval_changes" not in overrides and "eval_changes" in config:
        config.eval_changes = [0, 0]
    return config.lock()


def with_whole_numbers(config: ConfigDict, *keys: str) -> ConfigDict:
    """For lists that are empty by default, whose overrides arrive as text."""
    for key in keys:
        if not all(str(item).isdecimal() for item in config[key]):
            raise UsageError(f"{key} must be whole numbers, not {config[key]}.")
    return with_overrides(config, {key: list(map(int, config[key])) for key in keys})


def _parse(key: str, text: str, current: Any) -> Any:
    try:
        if isinstance(current, bool):
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if isinstance(current, list):
            items = [item.strip(" '\"") for item in text.strip(" []()").split(",")]
            return [_parse(key, item, current[0] if current else "") for item in items if item]
        value = type(current)(text)
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(text)
        return value
    except (KeyError, TypeError, ValueError):
        kinds = {bool: "true or false", int: "a whole number", float: "a finite number"}
        raise UsageError(f"{key} must be {kinds.get(type(current), 'like it is now')}, not {text!r}.") from None
