"""Typed views of a config's sections, for code that should not see the whole config."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, get_type_hints

from ml_collections import ConfigDict

Settings = TypeVar("Settings")


def settings_from(kind: type[Settings], section: ConfigDict | Mapping[str, Any], /, **values: Any) -> Settings:
    """Fills each field of the dataclass `kind` from `values`, or else from the section's key of the same name.

    Lists become tuples, and a field that is itself a dataclass is filled from its subsection. A frozen dataclass is
    therefore hashable, and can be a static argument of `jax.jit`.
    """
    types: dict[str, Any] = get_type_hints(kind)
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name in values:
            continue
        value = section[field.name]
        field_type = types[field.name]
        if is_dataclass(field_type) and isinstance(field_type, type):
            value = settings_from(field_type, value)
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return kind(**values)
