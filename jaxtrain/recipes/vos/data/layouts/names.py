"""Checks of the names of splits and videos."""

from pathlib import Path, PurePath

from jaxtrain.errors import NothingToScore, UsageError, unknown_name_error


def missing_split_error(root: Path, split: str, available: list[str]) -> UsageError:
    """Returns the error for a split that the data lacks. Training can go on without the default one, `val`."""
    error = unknown_name_error(f"split of {root}", split, available)
    return NothingToScore(*error.args) if split == "val" else error


def require_plain_name(name: str, origin: object) -> None:
    """Rejects a video's name that is a path, because it also names an output folder and could lead outside it."""
    if PurePath(name).name != name or name == "..":
        raise UsageError(f"{origin} lists {name!r}, which is not the name of a video's folder.")
