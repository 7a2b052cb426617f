"""Loading a config by its file or its name, choosing its presets, and overriding its keys."""

import math
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.defaults import ALTERNATIVES, base_config
from jaxtrain.errors import UsageError, require_choice, unknown_name_error

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a finite number"}


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns every value of a nested config under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def choose_presets(presets: str, **kinds: Collection[str]) -> list[str]:
    """Sorts the presets of `--config=FILE:PRESET,...` by kind, for a config file's `get_config`.

    Args:
      presets: comma-separated names, in any order.
      **kinds: the valid names of each kind of preset.

    Returns:
      The chosen name of each kind, in the order of `kinds`, or "" where none was chosen.

    Raises:
      UsageError: a name is unknown, or two names are of the same kind.

    Example:
      >>> import jaxtrain
      >>> jaxtrain.choose_presets("long,small", model=["small", "large"], data=["coco"], schedule=["short", "long"])
      ['small', '', 'long']
    """
    names = [name.strip() for name in presets.split(",") if name.strip()]
    all_valid_names = [name for valid_names in kinds.values() for name in valid_names]
    for name in names:
        require_choice("preset", name, all_valid_names)

    chosen = []
    for kind, valid_names in kinds.items():
        of_this_kind = [name for name in dict.fromkeys(names) if name in valid_names]
        if len(of_this_kind) > 1:
            raise UsageError(f"The presets {' and '.join(of_this_kind)} each name a {kind}. Choose one.")
        chosen.append(of_this_kind[0] if of_this_kind else "")
    return chosen


def shipped_configs() -> dict[str, Path]:
    """Returns the config file of each shipped recipe, by the recipe's name."""
    package = Path(__file__).parents[1]
    folder = package / "configs"
    if not folder.is_dir():  # A wheel has configs/ inside the package, and a checkout has it beside the package.
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def shipped_recipe(task: str) -> str:
    """Returns the name of the shipped recipe that a config's `task` names, or "" if it is a user's own."""
    return next((name for name in shipped_configs() if task == f"jaxtrain.recipes.{name}.task:make_task"), "")


def config_file(spec: str) -> Path:
    """Returns the file that `FILE.py[:PRESETS]` or `NAME[:PRESETS]` refers to."""
    source = spec.partition(":")[0]
    if source.endswith(".py"):
        path = Path(source)
    else:
        require_choice("config", source, shipped_configs())
        path = shipped_configs()[source]
    if not path.is_file():
        raise UsageError(f"There is no config file {path}. Shipped configs: {', '.join(shipped_configs())}.")
    return path


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config as `--config` and `--config.KEY=VALUE` do.

    Args:
      spec: a config file or the name of a shipped recipe, optionally with presets: `my_task.py` or `vos:aott,small`.
      overrides: values by dotted key. A string is parsed as the type that its key holds.

    Returns:
      A locked config, to which no key can be added by mistake.

    Raises:
      UsageError: the file, a preset or a key is unknown, or a string cannot be parsed.

    Example:
      >>> import jaxtrain
      >>> config = jaxtrain.load_config("classify:smoke", {"optimizer.lr": "3e-4", "steps": 50})
      >>> config.optimizer.lr, config.steps
      (0.0003, 50)
    """
    path = config_file(spec)
    get_config = runpy.run_path(str(path.resolve())).get("get_config")
    if get_config is None:
        raise UsageError(f"{path} is not a config: it defines no get_config(preset).")
    presets = spec.partition(":")[2]
    return with_overrides(get_config(presets), overrides or {})


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a locked copy with some dotted keys set. A string is parsed as the type that its key holds."""
    current = flatten(config)
    config = ConfigDict(config.to_dict())
    for key, value in overrides.items():
        if key not in current:
            raise unknown_name_error("config key", key, current)
        if isinstance(value, str):
            example = current[key]
            if example == []:  # An empty list does not show the type of its items, but the engine's default may.
                example = flatten(base_config()).get(key, [])
            value = _parse_like(key, value, example)
        config.update_from_flattened_dict({key: value})
    _reset_competing_keys(config, overrides)
    return config.lock()


def _reset_competing_keys(config: ConfigDict, overridden: Collection[str]) -> None:
    """Resets the keys that would keep an override from taking effect, as a preset's `epochs` would for `steps`."""
    for key, alternative in ALTERNATIVES.items():
        if key not in overridden:
            continue
        if alternative not in overridden:
            config.update_from_flattened_dict({alternative: 0.0})
        elif config[key] and config[alternative]:
            raise UsageError(
                f"{key}={config[key]} and {alternative}={config[alternative]} say the same thing. Set one."
            )
    if "eval_every" in overridden and "eval_changes" not in overridden and "eval_changes" in config:
        config.eval_changes = [0, 0]


def with_int_lists(config: ConfigDict, *keys: str) -> ConfigDict:
    """Converts the items of some lists to integers. The override of a list that is empty by default arrives as text."""
    for key in keys:
        if not all(str(item).isdecimal() for item in config[key]):
            raise UsageError(f"{key} must be whole numbers, not {config[key]}.")
    return with_overrides(config, {key: list(map(int, config[key])) for key in keys})


def _parse_like(key: str, text: str, example: Any) -> Any:
    """Parses `text` as a value of the same type as `example`."""
    try:
        if isinstance(example, bool):
            return _BOOLEANS[text.lower()]
        if isinstance(example, list):
            items = [item.strip(" '\"") for item in text.strip(" []()").split(",")]
            example_item = example[0] if example else ""
            return [_parse_like(key, item, example_item) for item in items if item]
        value = type(example)(text)
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(text)
        return value
    except (KeyError, TypeError, ValueError):
        expected = _TYPE_DESCRIPTIONS.get(type(example), "of the same type as its default")
        raise UsageError(f"{key} must be {expected}, not {text!r}.") from None
