"""Paths that are local or in a bucket. A bucket has no folders to make, and its files appear whole."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from etils import epath

from jaxtrain.errors import UsageError, require_choice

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
    draft = path if is_remote(path) else path.with_name(path.name + ".tmp")
    if not is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        draft.write_bytes(content)
    else:
        with content.open("rb") as source, draft.open("wb") as target:
            shutil.copyfileobj(source, target, 2**22)
    if draft != path:
        draft.replace(path)


def refuse_overwriting(source: Path, *written: Path) -> None:
    """Of files and of folders to write into: none may be the source or lie in it, or be the folder of its file."""
    source = source.expanduser().resolve()
    for path in written:
        if path.resolve().is_relative_to(source) or (path.resolve() == source.parent and source.is_file()):
            raise UsageError(f"Writing {path} would overwrite or add to {source}. Choose another --output.")
