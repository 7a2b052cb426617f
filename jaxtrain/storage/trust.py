"""Which code a saved config may run.

A run folder can come from anyone, and its config can name Python functions and files. Like direnv, jaxtrain keeps a
list of the code that this user has named or agreed to, and refuses a saved config that names any other.
"""

import hashlib
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.config.code import CODE_REFERENCE
from jaxtrain.config.loading import shipped_configs, shipped_recipe
from jaxtrain.errors import UsageError
from jaxtrain.paths import is_remote, write_atomically

log = logging.getLogger(__name__)
# Keys whose values are never loaded as code, though they may contain a colon. All other keys are searched.
_PLAIN_TEXT = ("follows", "data.root", "data.classes", "data.vocabulary", "data.label_columns", "data.labelled_list")


def allow_code(config: ConfigDict, workdir: Path) -> None:
    """Records that this user agrees to the code that the config names."""
    for _, reference in _code_references(config):
        name = _identity(reference, workdir)
        try:
            write_atomically(_permission_file(name), f"{name}\n".encode(errors="backslashreplace"))
        except OSError as error:
            log.warning("Cannot remember that %s is allowed (%s). To resume, pass --allow_code.", reference, error)


def check_code(config: ConfigDict, workdir: Path, named_by_user: Collection[str], agreed: bool) -> None:
    """Refuses a config read from `workdir` that names code which the user has neither allowed, set nor `agreed` to."""
    if agreed:
        allow_code(config, workdir)
        return
    untrusted = [
        f"{key}={reference}"
        for key, reference in _code_references(config)
        if key not in named_by_user and not _permission_file(_identity(reference, workdir)).exists()
    ]
    if untrusted:
        raise UsageError(
            f"{workdir} names code that is not part of jaxtrain and that you have not run here: "
            f"{', '.join(untrusted)}. Nothing was imported. If you trust that code, add --allow_code once. "
            "To use only the weights, pass your own --config with --weights."
        )


def _code_references(config: ConfigDict) -> Iterator[tuple[str, str]]:
    """Yields each key and string of the config that may name code which does not ship with jaxtrain."""
    for key, text in _strings(config.to_dict()):
        is_shipped_task = key == "task" and shipped_recipe(text)
        is_shipped_config = key.endswith(".config") and text.partition(":")[0] in shipped_configs()
        if CODE_REFERENCE.search(text) and not (is_shipped_task or is_shipped_config or key in _PLAIN_TEXT):
            yield key, text


def _strings(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields every string with its dotted key. A section's keys count too, since a loop over it would yield them."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield key, name
            yield from _strings(item, f"{key}.{name}" if key else name)


def _identity(reference: str, workdir: Path) -> str:
    """Returns the text by which a permission for this code is stored.

    A module counts by its name, and a file by its absolute path, so that its owner can edit it. A file inside the run
    folder counts by its content too, since another download could replace it.
    """
    if ".py:" in reference:
        stem, _, function = reference.rpartition(".py:")
    elif reference.endswith(".py"):
        stem = reference.removesuffix(".py")
        function = ""
    else:
        return reference
    file = Path(f"{stem}.py").resolve()
    came_with_run = not is_remote(workdir) and file.is_relative_to(workdir.resolve()) and file.is_file()
    digest = hashlib.sha256(file.read_bytes()).hexdigest() if came_with_run else ""
    return f"{file}:{function} {digest}".strip()


def _permission_file(identity: str) -> Path:
    """Returns the file whose existence says that this user allows the code."""
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return data_home / "jaxtrain" / "allowed" / hashlib.sha256(os.fsencode(identity)).hexdigest()
