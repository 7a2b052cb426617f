"""Files in COCO's format for results."""

import json
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError
from jaxtrain.paths import write_atomically


def write(path: Path, results: Iterable[dict[str, Any]]) -> None:
    write_atomically(path, ("[" + ",\n".join(map(json.dumps, results)) + "]\n").encode())


def entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Each with the words that name it in a message."""
    if not isinstance(results := read_json(path), list):
        raise UsageError(f"{path} must hold a list of detections.")
    return ((f"{path}, detection {number}", result) for number, result in enumerate(results))


def require_known(where: str, result: Any, split: str, **known: Container) -> None:
    for key, values in known.items():
        if result[key] not in values:
            raise UsageError(f"{where}: data.split={split} has no {key} {result[key]!r}.")
