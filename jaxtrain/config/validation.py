"""Helpers for refusing a bad setting with a message that names it."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from ml_collections import ConfigDict

from jaxtrain.errors import UsageError


def refuse_together(config: ConfigDict, first: str, second: str, advice: str) -> NoReturn:
    """Raises the error for two keys whose values cannot be combined."""
    raise UsageError(f"{first}={config[first]} cannot go with {second}={config[second]}. {advice}")


def require_bounds(config: ConfigDict, bounds: Mapping[str, tuple[float, float]]) -> None:
    """Refuses a number, or a list holding one, outside its key's inclusive bounds."""
    for key, (low, high) in bounds.items():
        values = config[key] if isinstance(config[key], list) else [config[key]]
        if not values:
            raise UsageError(f"{key} must not be empty.")
        if not all(low <= value <= high for value in values):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"{key} must be {allowed}, not {config[key]}.")


def require_size_setting(config: ConfigDict, key: str, least: int = 8) -> None:
    """Refuses a setting that is not a height and a width, each from `least` to 4096."""
    require_bounds(config, {key: (least, 4096)})
    if len(config[key]) != 2:
        raise UsageError(f"{key} must be a height and a width, not {config[key]}.")


def require_ranges(config: ConfigDict, bounds: Mapping[str, Any]) -> None:
    """Checks the bounds as `require_bounds` does, and also refuses a list that is not a range `[low, high]`."""
    require_bounds(config, bounds)
    for key in bounds:
        ends = config[key]
        if isinstance(ends, list) and (len(ends) != 2 or ends[0] > ends[1]):
            raise UsageError(f"{key} must be two numbers, the lower first, not {ends}.")
