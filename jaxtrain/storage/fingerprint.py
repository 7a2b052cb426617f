"""Recognising data cheaply, wherever it has been moved or copied to."""

import hashlib
import math
import os
import unicodedata
from pathlib import Path

from jaxtrain.paths import walk
from jaxtrain.storage.outputs import read_ledger

PACKED_FROM = "packed_from.txt"  # Packed data has a file of this name, with the `file_samples` of its source.
_MAX_FILES_READ = 2000
_MAX_FILE_SAMPLES = 32
_PIECE_BYTES = 2**14
_HEX_DIGITS = 6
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
    stride = math.ceil(len(files) / _MAX_FILES_READ)
    digest = hashlib.sha256()
    for position, (name, file) in enumerate(files):
        size = file.stat().st_size
        digest.update(os.fsencode(f"{name}\0{size}\0"))
        if position % stride == 0 and os.access(file, os.R_OK):
            digest.update(_read_pieces(file, size))
    return digest.hexdigest()[:16]


def file_samples(root: str) -> str:
    """Returns digests of up to 32 files, by which a part, a superset or a packed copy of the data can be recognised."""
    path = Path(root).expanduser()
    if (path / PACKED_FROM).is_file():
        return (path / PACKED_FROM).read_text(encoding="utf-8")
    files = [file for _, file in _data_files(path) if os.access(file, os.R_OK)]
    stride = max(1, math.ceil(len(files) / _MAX_FILE_SAMPLES))
    return " ".join(_digest_of_name_and_size(file) + _digest_of_content(file) for file in files[::stride])


def shares_files(root: str, samples: str) -> bool:
    """Returns whether `root` has a quarter of the sampled files. Unrelated data may share a few, like blank masks."""
    path = Path(root).expanduser()
    wanted = set(samples.split())
    if (path / PACKED_FROM).is_file():
        present = set(file_samples(root).split())
    else:
        # Only the files whose name and size match a sample are read.
        wanted_prefixes = {sample[:_HEX_DIGITS] for sample in wanted}
        present = set()
        for _, file in _data_files(path):
            prefix = _digest_of_name_and_size(file)
            if prefix in wanted_prefixes:
                present.add(prefix + _digest_of_content(file))
    return bool(wanted) and 4 * len(wanted & present) >= len(wanted)


def _digest_of_name_and_size(file: Path) -> str:
    return hashlib.sha256(os.fsencode(f"{file.name}\0{file.stat().st_size}")).hexdigest()[:_HEX_DIGITS]


def _digest_of_content(file: Path) -> str:
    return hashlib.sha256(_read_pieces(file, file.stat().st_size)).hexdigest()[:_HEX_DIGITS]


def _read_pieces(file: Path, size: int) -> bytes:
    """Returns all of a small file, and the start, the middle and the end of a larger one."""
    with file.open("rb") as content:
        if size <= 3 * _PIECE_BYTES:
            return content.read()
        offsets = (0, size // 2, size - _PIECE_BYTES)
        return b"".join(os.pread(content.fileno(), _PIECE_BYTES, offset) for offset in offsets)


def _data_files(root: Path) -> list[tuple[str, Path]]:
    """Lists the files with their paths inside `root`, without run folders and jaxtrain's scores and exports."""
    if not root.exists():
        return []
    if root.is_file() and root.suffix.lower() != ".csv" and root.name != "data.yaml":
        return [("", root)]
    if not root.is_dir():
        root = root.parent  # The images that such a file lists, and their other splits, lie beside it.
    files = {}
    results: set[Path] = set()
    for folder, entries in walk(root, skip=_is_run_folder):
        results |= _scores_and_exports(folder)
        prefix = folder.relative_to(root).as_posix()
        for entry in entries:
            file = folder / entry.name
            if entry.is_file() and file not in results and not entry.name.lower().endswith(_IGNORED_SUFFIXES):
                files[unicodedata.normalize("NFC", f"{prefix}/{entry.name}")] = file
    return sorted(files.items())


def _scores_and_exports(folder: Path) -> set[Path]:
    results = [result for result in read_ledger(folder) if result.mode in ("eval", "score", "export")]
    return {folder / name for result in results for name in result.sha256}


def _is_run_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "parameters.txt").exists()
