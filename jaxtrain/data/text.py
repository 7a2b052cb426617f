"""Reading and writing text, JSON and JSON Lines files, with errors that name the file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxtrain.errors import UsageError
from jaxtrain.paths import write_atomically


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read {path} as UTF-8 text: {error}") from error


def read_lines(path: Path) -> list[str]:
    """Returns the lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise UsageError(f"Cannot read {path} as JSON: it is nested too deeply.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as JSON: {error}") from error


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the location ("file, line N") and the object of each non-blank line of a JSON Lines file."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    where = f"{path}, line {number}"
                    yield where, _parse_line(where, line)
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read {path} as UTF-8 text: {error}") from error


def _parse_line(where: str, line: str) -> dict[str, Any]:
    try:
        entry = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise UsageError(f"{where} is not JSON: {error.msg}, at column {error.colno}.") from error
    except (RecursionError, ValueError):
        raise UsageError(f"{where} is nested too deeply, or has too long a number.") from None
    if not isinstance(entry, dict):
        raise UsageError(f"{where} must hold one object, in braces.")
    return entry


def write_json_lines(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    """Writes a JSON Lines file atomically."""
    text = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)
    write_atomically(path, text.encode(errors="backslashreplace"))
