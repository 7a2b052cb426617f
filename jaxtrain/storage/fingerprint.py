"""A cheap digest of a data folder, which stays the same when the folder is moved or copied."""

import hashlib
import os
import unicodedata
from pathlib import Path

from jaxtrain.paths import walk
from jaxtrain.storage.outputs import LEDGER, read_ledger

_SAMPLED_FILES, _PIECE_BYTES = 2000, 2**14
# Notes, code and logs often lie beside data and change on their own.
_IGNORED_SUFFIXES = (".md", ".py", ".pyc", ".ipynb", ".sh", ".log", ".out", ".err", "thumbs.db", "desktop.ini")


def fingerprint(root: str) -> str:
    """Returns a digest of the name and size of every file under `root`, and of the content of up to 2,000 of them.

    A root that is no local path, such as an address that a user's own task opens, counts by its text.
    """
    path = Path(root).expanduser()
    if not path.exists():
        return hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
    files = sorted(_data_files(path).items()) if path.is_dir() else [("", path)]
    stride, digest = -(-len(files) // _SAMPLED_FILES), hashlib.sha256()
    for position, (name, file) in enumerate(files):
        size = file.stat().st_size
        digest.update(os.fsencode(f"{name}\0{size}\0"))
        if position % stride == 0 and os.access(file, os.R_OK):
            digest.update(_sample(file, size))
    return digest.hexdigest()[:16]


def _sample(file: Path, size: int) -> bytes:
    """Returns a small file whole, and of a larger one its start, middle and end."""
    with file.open("rb") as content:
        if size <= 3 * _PIECE_BYTES:
            return content.read()
        return b"".join(os.pread(content.fileno(), _PIECE_BYTES, at) for at in (0, size // 2, size - _PIECE_BYTES))


def _data_files(root: Path) -> dict[str, Path]:
    """Returns the files by their path inside `root`, without run folders and jaxtrain's own scores and predictions."""
    files, results = {}, set()
    for folder, entries in walk(root, skip=_is_run_folder):
        if (folder / LEDGER).exists():
            # Packed data is data, and so are predictions that are themselves the root.
            data_modes = ("pack", "predict") if folder == root else ("pack",)
            results |= {folder / name for x in read_ledger(folder) if x.mode not in data_modes for name in x.sha256}
        prefix = folder.relative_to(root).as_posix()
        for entry in entries:
            file = folder / entry.name
            if entry.is_file() and file not in results and not entry.name.lower().endswith(_IGNORED_SUFFIXES):
                files[unicodedata.normalize("NFC", f"{prefix}/{entry.name}")] = file
    return files


def _is_run_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "parameters.txt").exists()
