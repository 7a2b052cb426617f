"""Paths that are local or in a bucket. A bucket has no folders to make, and its files appear whole."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from etils import epath

from jaxtrain.errors import UsageError, require_choice

HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")  # What operating systems leave among a user's files.
_CLIENTS = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}


def as_path(text: str | Path) -> Path:
    """A local path or, for an address such as `gs://bucket/run`, the etils path that behaves like one."""
    scheme, remote, _ = str(text).partition("://")
    if not remote:
        return Path(text).expanduser()
    require_choice("kind of storage", scheme, _CLIENTS)
    import fsspec

    # Another machine may write there, which a cached listing would hide.
    fsspec.config.conf.setdefault("gcs" if scheme == "gs" else scheme, {}).setdefault("use_listings_cache", False)
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise UsageError(f"Opening {text} needs a client. Run: pip install {_CLIENTS[scheme]}") from error
    return cast(Path, epath.Path(text))


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def files_below(folder: Path) -> Iterator[str]:
    """Their paths relative to the folder."""
    for path in children(folder):
        yield from (f"{path.name}/{name}" for name in files_below(path)) if path.is_dir() else [path.name]


def remove_tree(folder: Path) -> None:
    epath.Path(folder).rmtree(missing_ok=True)


def write_atomically(path: Path, content: bytes | Path) -> None:
    """Writes bytes, or copies a file. Readers see the old file or the new one, never a part."""
    if is_remote(path):
        _write(path, content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.tmp")
    try:
        _write(draft, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write(path: Path, content: bytes | Path) -> None:
    if isinstance(content, bytes):
        path.write_bytes(content)
        return
    with content.open("rb") as source, path.open("wb") as target:
        shutil.copyfileobj(source, target, 2**22)


def absolute(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def walk(root: Path, skip: Callable[[Path], bool] = lambda folder: False) -> Iterator[tuple[Path, list[os.DirEntry]]]:
    """Yields each readable local folder with its visible entries. It follows symbolic links, but not in a circle."""
    pending = [(root, frozenset[str]())]
    while pending:
        folder, ancestors = pending.pop()
        if (real := os.path.realpath(folder)) in ancestors or not (folder.is_dir() and os.access(folder, os.R_OK)):
            continue
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(HIDDEN_PREFIXES)]
        yield folder, entries
        inner = (folder / entry.name for entry in entries if entry.is_dir())
        pending += [(path, ancestors | {real}) for path in inner if not skip(path)]
