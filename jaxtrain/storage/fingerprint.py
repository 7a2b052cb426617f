"""Recognising data cheaply, wherever it has been moved or copied to."""

import hashlib
import os
import unicodedata
from pathlib import Path

from jaxtrain.paths import walk
from jaxtrain.storage.outputs import LEDGER, read_ledger

PACKED_FROM = "packed_from.txt"  # In packed data, the `file_samples` of its source.
_SAMPLED_FILES, _PIECE_BYTES = 2000, 2**14
_RECORDED_FILES, _DIGITS = 32, 6
# Notes, code and logs often lie beside data and change on their own.
_IGNORED_SUFFIXES = (".md", ".py", ".pyc", ".ipynb", ".sh", ".log", ".out", ".err", "thumbs.db", "desktop.ini")


def fingerprint(root: str) -> str:
    """Returns a digest of the name and size of every file under `root`, and of the content of up to 2,000 of them.

    A root that is no local path, such as an address that a user's own task opens, counts by its text.
    """
    path = Path(root).expanduser()
    if not path.exists():
        return hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
    files = _data_files(path)
    stride, digest = -(-len(files) // _SAMPLED_FILES), hashlib.sha256()
    for position, (name, file) in enumerate(files):
        size = file.stat().st_size
        digest.update(os.fsencode(f"{name}\0{size}\0"))
        if position % stride == 0 and os.access(file, os.R_OK):
            digest.update(_sample(file, size))
    return digest.hexdigest()[:16]


def file_samples(root: str) -> str:
    """Returns a digest each of up to 32 files, by which a part, a superset or a packed copy of the data is known."""
    path = Path(root).expanduser()
    if (path / PACKED_FROM).is_file():
        return (path / PACKED_FROM).read_text(encoding="utf-8")
    files = [file for _, file in _data_files(path) if os.access(file, os.R_OK)] if path.exists() else []
    chosen = files[:: -(-len(files) // _RECORDED_FILES) or 1]
    return " ".join(f"{_name_and_size(file)}{_content(file)}" for file in chosen)


def shares_files(root: str, samples: str) -> bool:
    """Whether `root` holds a quarter of the sampled files. Unrelated data may share a few, such as blank masks."""
    path, wanted = Path(root).expanduser(), set(samples.split())
    if (path / PACKED_FROM).is_file():
        found = set(file_samples(root).split())
    else:
        prefixes = {sample[:_DIGITS] for sample in wanted}
        candidates = ((_name_and_size(file), file) for _, file in (_data_files(path) if path.exists() else ()))
        found = {f"{prefix}{_content(file)}" for prefix, file in candidates if prefix in prefixes}
    return bool(wanted) and 4 * len(wanted & found) >= len(wanted)


def _name_and_size(file: Path) -> str:
    return hashlib.sha256(os.fsencode(f"{file.name}\0{file.stat().st_size}")).hexdigest()[:_DIGITS]


def _content(file: Path) -> str:
    return hashlib.sha256(_sample(file, file.stat().st_size)).hexdigest()[:_DIGITS]


def _sample(file: Path, size: int) -> bytes:
    """Returns a small file whole, and of a larger one its start, middle and end."""
    with file.open("rb") as content:
        if size <= 3 * _PIECE_BYTES:
            return content.read()
        return b"".join(os.pread(content.fileno(), _PIECE_BYTES, at) for at in (0, size // 2, size - _PIECE_BYTES))


def _data_files(root: Path) -> list[tuple[str, Path]]:
    """Lists the files by their paths inside `root`, without run folders and jaxtrain's scores and exports."""
    if root.is_file() and root.suffix.lower() != ".csv":
        return [("", root)]
    root = root if root.is_dir() else root.parent  # A table's images and its other splits lie beside it.
    files, results = {}, set()
    for folder, entries in walk(root, skip=_is_run_folder):
        if (folder / LEDGER).exists():
            ledger = (result for result in read_ledger(folder) if result.mode in ("eval", "score", "export"))
            results |= {folder / name for result in ledger for name in result.sha256}
        prefix = folder.relative_to(root).as_posix()
        for entry in entries:
            file = folder / entry.name
            if entry.is_file() and file not in results and not entry.name.lower().endswith(_IGNORED_SUFFIXES):
                files[unicodedata.normalize("NFC", f"{prefix}/{entry.name}")] = file
    return sorted(files.items())


def _is_run_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "parameters.txt").exists()
