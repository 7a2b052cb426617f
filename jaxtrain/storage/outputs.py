"""Writing a command's `--output` without destroying anything.

A command writes into a hidden staging folder, and its files are moved into place only once it has succeeded. A ledger
in the output folder holds the SHA-256 of every file placed there. It tells an earlier result, which may be replaced,
from a file that is somebody's work.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from jaxtrain.errors import Failure, UsageError, require_writable
from jaxtrain.paths import files_below, is_remote, walk, write_atomically

LEDGER = ".jaxtrain-outputs.json"
_STAGING_PREFIX = ".jaxtrain-unfinished-"
_FOLDER_MODES = ("predict", "pack", "preview")
# Readers take files of these kinds for data, so none is added to a folder of input that has some.
_DATA_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".npy", ".mat", ".nii", ".gz", ".flo")


@dataclass(frozen=True)
class Result:
    """The files that one command placed in a folder."""

    mode: str
    output_name: str  # The name of --output if that is a file, and otherwise empty.
    source: str  # The absolute path of --input, or empty.
    sha256: dict[str, str]  # By each file's path inside the folder.


def read_ledger(folder: Path) -> list[Result]:
    """Returns the results in a folder. Without a readable ledger there are none, so every file is protected."""
    try:
        results = [Result(**entry) for entry in json.loads((folder / LEDGER).read_bytes())["results"]]
        paths = [PurePath(name) for result in results for name in result.sha256]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    return [] if any(path.is_absolute() or ".." in path.parts for path in paths) else results


def _write_ledger(folder: Path, results: Iterable[Result]) -> None:
    write_atomically(folder / LEDGER, json.dumps({"results": list(map(asdict, results))}, indent=1).encode())


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock was taken. Some file systems have no locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        taken = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            taken = True
        yield taken
    finally:
        os.close(descriptor)


class Output:
    """The place that a command's result goes to.

    Args:
      mode: the command's mode. Only a result of the same mode is replaced without `overwrite`.
      path: `--output`, a file or a folder. A file's companions go beside it.
      inputs: the files and folders that the command reads. They are never replaced.
      source: `--input`, which tells a repeated command from another one that shares the folder.
      overwrite: whether to replace files that jaxtrain did not write, or that were edited since.
    """

    def __init__(
        self, mode: str, path: Path, inputs: Sequence[Path] = (), source: Path | None = None, overwrite: bool = False
    ):
        self.path, self._overwrite = path, overwrite
        self._is_folder = mode in _FOLDER_MODES
        self._folder = path if self._is_folder else path.parent
        self._inputs = [Path(os.path.realpath(x)) for x in (*inputs, source) if x and not is_remote(x) and x.exists()]
        self._result = Result(mode, "" if self._is_folder else path.name, str(source.resolve()) if source else "", {})

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields the path to write to in place of `path`. Nothing is replaced unless the block succeeds."""
        if self.path.exists() and self.path.is_dir() != self._is_folder:
            raise UsageError(f"--output={self.path} exists and is {'a folder' if self.path.is_dir() else 'a file'}.")
        require_writable("--output", self._folder)
        repeated = [name for old in read_ledger(self._folder) if self._repeats(old) for name in old.sha256]
        self.require_free(repeated if self._is_folder else [self.path.name])
        try:
            with self._staging_folder() as staging:
                yield staging if self._is_folder else staging / self.path.name
                self._place(staging)
        except OSError as error:
            raise Failure(f"Could not finish {self.path}: {error}. What was there before is unchanged.") from error

    def require_free(self, names: Collection[str]) -> None:
        """Refuses if files of these names, relative to the output folder, could not be placed.

        Placing checks every file. A command that knows its names calls this first, to fail before the slow part.
        """
        earlier = read_ledger(self._folder)
        written: dict[str, set[str]] = {}
        for result in (old for old in earlier if old.mode == self._result.mode):
            for name, digest in result.sha256.items():
                written.setdefault(name, set()).add(digest)
        for name in sorted({*names, *self._stale(earlier, names)}):
            self._require_replaceable(self._folder / name, written.get(name, set()))
        added = {(self._folder / name).parent for name in names if name not in written and _is_data(name)}
        for folder in added:
            self._refuse_adding_to_data(folder, written)

    def refuse_inside(self, folder: str | Path | None) -> None:
        """Refuses an output in a folder whose subfolders are all read as data, where it would be read next time."""
        if folder and self.path.resolve().is_relative_to(Path(folder).expanduser().resolve()):
            raise UsageError(f"--output={self.path} would overwrite or add to the data in {folder}. Choose another.")

    def _require_replaceable(self, file: Path, digests: set[str]) -> None:
        if not os.path.lexists(file):
            require_writable("--output", file.parent)
            return
        if file.is_dir():
            raise UsageError(f"{file} is a folder, where this command writes a file. Choose another --output.")
        if self._is_input(file, is_earlier_result=bool(digests)):
            raise UsageError(f"{file} is an input of this command, and would be overwritten. Choose another --output.")
        if self._overwrite or (file.is_file() and _sha256(file) in digests):
            return
        reason = "was edited since jaxtrain wrote it" if digests else f"is no result of --mode={self._result.mode}"
        raise UsageError(f"{file} {reason}, and would be overwritten. Choose another --output, or pass --overwrite.")

    def _refuse_mixing_sequences(self, names: Collection[str]) -> None:
        """Refuses to overwrite a part of someone's numbered frames, whose rest would then pass for the result."""
        known = {*names, *(name for result in read_ledger(self._folder) for name in result.sha256)}
        numbered = (PurePath(name) for name in names if PurePath(name).stem.isdecimal())
        for parent, suffix in {(path.parent, path.suffix) for path in numbered if (self._folder / path).exists()}:
            for file in sorted((self._folder / parent).glob(f"*{suffix}")):
                if file.stem.isdecimal() and (parent / file.name).as_posix() not in known:
                    raise UsageError(
                        f"{file} would be left among the new frames. Move it away, or choose another --output."
                    )

    def _is_input(self, file: Path, is_earlier_result: bool) -> bool:
        real = Path(os.path.realpath(file))
        holders = [path for path in self._input_trees if real.is_relative_to(path)]
        if not is_earlier_result:
            return bool(holders)
        # A result may lie in a folder that is read, as scores do in a run folder, and not be read itself.
        output = self.path.resolve()
        is_read = _is_data(file.name) or self._result.mode != "predict"
        return any((path.is_relative_to(output) and (is_read or path != output)) or path == real for path in holders)

    def _refuse_adding_to_data(self, folder: Path, written: Collection[str]) -> None:
        files = (path for path in folder.glob("[!.]*") if _is_data(path.name))
        has_data = any(path.relative_to(self._folder).as_posix() not in written for path in files)
        if has_data and any(folder.resolve().is_relative_to(path) for path in self._input_trees):
            raise UsageError(f"Writing into {folder} would overwrite or add to the input. Choose another --output.")

    @cached_property
    def _input_trees(self) -> set[Path]:
        """The inputs, and the targets of the symbolic links inside them."""
        linked = {
            Path(os.path.realpath(entry.path))
            for path in self._inputs
            for _, entries in walk(path)
            for entry in entries
            if entry.is_symlink()
        }
        return {*self._inputs, *linked}

    def _repeats(self, old: Result) -> bool:
        return replace(old, sha256={}) == self._result

    def _stale(self, earlier: Iterable[Result], names: Collection[str]) -> set[str]:
        """The files of the earlier results that a new one with these names replaces as a whole."""
        new, names = self._result, set(names)

        def is_replaced(old: Result) -> bool:
            redoes_a_part = bool(old.source and new.source) and Path(old.source) in Path(new.source).parents
            overlaps = old.mode == new.mode and not names.isdisjoint(old.sha256)
            return (overlaps and not redoes_a_part) or (bool(new.source) and self._repeats(old))

        return {name for old in earlier if is_replaced(old) for name in old.sha256} - names

    @contextmanager
    def _staging_folder(self) -> Iterator[Path]:
        """Lies inside the output folder, so that placing a file is a rename."""
        created = [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
        with ExitStack() as stack:
            stack.callback(_remove_if_empty, created)
            self._folder.mkdir(parents=True, exist_ok=True)
            with _locked(self._folder):
                for leftover in self._folder.glob(f"{_STAGING_PREFIX}*"):
                    with suppress(FileNotFoundError), _locked(leftover, wait=False) as is_abandoned:
                        if is_abandoned:
                            shutil.rmtree(leftover)
                hidden = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=self._folder))
                stack.enter_context(_locked(hidden))
                stack.callback(shutil.rmtree, hidden, ignore_errors=True)
            (hidden / "files").mkdir()
            yield hidden / "files"

    def _place(self, staging: Path) -> None:
        new = replace(self._result, sha256={name: _sha256(staging / name) for name in files_below(staging)})
        with _locked(self._folder):
            try:
                self.require_free(new.sha256)
                self._refuse_mixing_sequences(new.sha256)
            except UsageError as refusal:
                kept = shutil.move(staging, tempfile.mkdtemp(prefix="jaxtrain-"))
                raise UsageError(f"{refusal} The new result is in {kept}.") from None
            earlier = read_ledger(self._folder)
            stale = self._stale(earlier, new.sha256)
            # Until all files have moved, the ledger lists both versions, so a kill makes none of them look edited.
            _write_ledger(self._folder, [*earlier, new])
            for name in stale:
                (self._folder / name).unlink(missing_ok=True)
                _remove_if_empty(self._folder / parent for parent in PurePath(name).parents[:-1])
            for name in new.sha256:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staging / name, self._folder / name)
            gone = stale | new.sha256.keys()
            rest = [replace(old, sha256={x: old.sha256[x] for x in old.sha256 if x not in gone}) for old in earlier]
            _write_ledger(self._folder, [result for result in (*rest, new) if result.sha256])


def _is_data(name: str) -> bool:
    return name.lower().endswith(_DATA_SUFFIXES)


def _remove_if_empty(folders: Iterable[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
