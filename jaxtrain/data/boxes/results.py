"""Result files in the COCO format: a JSON list of detections."""

import json
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError
from jaxtrain.paths import write_atomically


def write(path: Path, results: Iterable[dict[str, Any]]) -> None:
    """Writes the detections atomically, one on each line."""
    lines = ",\n".join(map(json.dumps, results))
    write_atomically(path, f"[{lines}]\n".encode())


def entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Returns the location ("file, detection N") and the content of each detection in a file."""
    results = read_json(path)
    if not isinstance(results, list):
        raise UsageError(f"{path} must hold a list of detections.")
    return ((f"{path}, detection {number}", result) for number, result in enumerate(results))


def require_known_ids(where: str, result: Any, split: str, **known: Container) -> None:
    """Raises `UsageError` unless, for each keyword, the detection's field of that name is among the values passed."""
    for key, values in known.items():
        if result[key] not in values:
            raise UsageError(f"{where}: data.split={split} has no {key} {result[key]!r}.")
