"""File operations that work on local paths and in buckets. A bucket has no real folders, and cannot rename."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from etils import epath

from jaxtrain.errors import Failure, UsageError, require_choice

# Where TensorFlow is installed, etils would use its file systems, which lack S3. It decides at its first use of a path.
os.environ.setdefault("EPATH_USE_TF", "0")
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")  # Operating systems leave such entries among a user's files.
_CLIENTS = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}
_COPY_BUFFER_BYTES = 2**22


def as_path(text: str | Path) -> Path:
    """Returns a local path or, for an address such as `gs://bucket/run`, an etils path that behaves like one."""
    scheme, separator, _ = str(text).partition("://")
    if not separator:
        return Path(text).expanduser()
    require_choice("kind of storage", scheme, _CLIENTS)
    import fsspec

    # Another machine may write there, which a cached listing would hide.
    protocol = "gcs" if scheme == "gs" else scheme
    fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise UsageError(f"Opening {text} needs a client. Run: pip install {_CLIENTS[scheme]}") from error
    return cast(Path, epath.Path(text))


def is_remote(path: Path) -> bool:
    return "://" in str(path)


@contextmanager
def explain_bucket_errors(path: Path) -> Iterator[None]:
    """Re-raises an outage, a missing bucket or a refused key as a `Failure`. Each client has its own types for them."""
    try:
        yield
    except (UsageError, Failure):
        raise
    except Exception as error:
        if not is_remote(path):
            raise
        raise Failure(
            f"Cannot use {path} ({type(error).__name__}: {str(error)[:300]}). "
            "Check the bucket's name, the credentials and the connection."
        ) from error


def children(folder: Path) -> list[Path]:
    """Returns a folder's entries in order, or none if it does not exist. An outage raises, and never looks empty."""
    with suppress(FileNotFoundError, NotADirectoryError):
        # Some tools mark a bucket's folder with an empty object named `FOLDER/`, which is listed as the folder itself.
        return sorted(path for path in folder.iterdir() if path != folder)
    return []


def files_below(folder: Path) -> Iterator[str]:
    """Yields the relative path of every file in a folder and its subfolders."""
    for path in children(folder):
        if path.is_dir():
            yield from (f"{path.name}/{name}" for name in files_below(path))
        elif not is_remote(path) or path.exists():  # Some servers go on listing a folder that has become empty.
            yield path.name


def remove_tree(folder: Path) -> None:
    epath.Path(folder).rmtree(missing_ok=True)


def read_atomically(path: Path) -> bytes:
    """Reads a small file that another process may replace at any moment."""
    if not is_remote(path):
        return path.read_bytes()
    import fsspec

    # An opened object is fetched only if it still has the version that was opened. This asks for whichever is there.
    bucket, name = fsspec.url_to_fs(str(path))
    return bucket.cat_file(name)


def write_atomically(path: Path, content: bytes | Path) -> None:
    """Writes bytes, or copies a file. Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.tmp")
    if is_remote(path):
        import fsspec

        # Some S3 servers empty an object if an upload to it is cut off. A copy within the server cannot be cut off.
        write_in_place(draft, content)
        bucket, _ = fsspec.url_to_fs(str(path))
        bucket.cp_file(str(draft), str(path))
        bucket.rm_file(str(draft))
        return
    try:
        write_in_place(draft, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_in_place(path: Path, content: bytes | Path) -> None:
    """Writes bytes, or copies a file. An interruption may leave a part, so use this only where that does no harm."""
    if not is_remote(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
        return
    with content.open("rb") as source, path.open("wb") as target:
        shutil.copyfileobj(source, target, _COPY_BUFFER_BYTES)


def absolute(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def walk(root: Path, skip: Callable[[Path], bool] = lambda folder: False) -> Iterator[tuple[Path, list[os.DirEntry]]]:
    """Yields each readable local folder with its visible entries. It follows symbolic links, except into a cycle."""
    pending = [(root, frozenset[str]())]
    while pending:
        folder, ancestors = pending.pop()
        real_path = os.path.realpath(folder)
        if real_path in ancestors or not (folder.is_dir() and os.access(folder, os.R_OK)):
            continue
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(HIDDEN_PREFIXES)]
        yield folder, entries
        subfolders = (folder / entry.name for entry in entries if entry.is_dir())
        pending += [(subfolder, ancestors | {real_path}) for subfolder in subfolders if not skip(subfolder)]
