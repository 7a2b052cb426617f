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
from typing import Self

from jaxtrain.errors import Failure, UsageError, require_writable
from jaxtrain.paths import files_below, is_remote, walk, write_atomically

LEDGER = ".jaxtrain-outputs.json"
_STAGING_PREFIX = ".jaxtrain-unfinished-"
_FOLDER_MODES = ("predict", "label", "pack", "preview")
# Readers take files of these kinds for data, so none is added to a folder of input that has some.
_DATA_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".npy", ".mat", ".nii", ".gz", ".flo")


@dataclass(frozen=True)
class Result:
    """The files that one command placed in a folder."""

    mode: str
    output_name: str  # The name of --output if that is a file, and otherwise empty.
    source: str  # The absolute path of --input, or empty.
    sha256: dict[str, str]  # Each file's digest, by its path inside the folder.

    def without(self, names: Collection[str]) -> Self:
        return replace(self, sha256={name: digest for name, digest in self.sha256.items() if name not in names})


def read_ledger(folder: Path) -> list[Result]:
    """Returns the results in a folder. Without a readable ledger there are none, so every file is protected."""
    try:
        results = [Result(**entry) for entry in json.loads((folder / LEDGER).read_bytes())["results"]]
        paths = [PurePath(name) for result in results for name in result.sha256]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        return []  # Such a ledger could have files outside the folder deleted.
    return results


def _write_ledger(folder: Path, results: Iterable[Result]) -> None:
    write_atomically(folder / LEDGER, json.dumps({"results": list(map(asdict, results))}, indent=1).encode())


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _try_lock(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Locks a folder, and yields whether that worked. Some file systems have no locks."""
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
    """The destination of a command's result, which never overwrites an input or a file that is somebody's work.

    `Task.predict` receives one as `Request.destination`. Your own script can use one to write files as safely.

    Args:
      mode: the command's mode. Only a result of the same mode is replaced without `overwrite`.
      path: `--output`, a file or a folder. A file's companions go beside it.
      inputs: the files and folders that the command reads. They are never replaced.
      source: `--input`, which tells a repeated command from another one that shares the folder.
      overwrite: whether to replace files that jaxtrain did not write, or that were edited since.

    Example:
      >>> import pathlib, tempfile, jaxtrain
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     output = jaxtrain.Output("predict", pathlib.Path(folder))
      ...     with output.staged() as staging:
      ...         _ = (staging / "labels.txt").write_text("cat")
      ...     (output.path / "labels.txt").read_text()
      'cat'
    """

    def __init__(
        self, mode: str, path: Path, inputs: Sequence[Path] = (), source: Path | None = None, overwrite: bool = False
    ):
        self.path = path
        self._overwrite = overwrite
        self._is_folder = mode in _FOLDER_MODES
        self._folder = path if self._is_folder else path.parent
        local_inputs = [item for item in (*inputs, source) if item and not is_remote(item)]
        self._inputs = [Path(os.path.realpath(item)) for item in local_inputs if item.exists()]
        self._result = Result(
            mode,
            output_name="" if self._is_folder else path.name,
            source=str(source.resolve()) if source else "",
            sha256={},
        )

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields the path to write to in place of `path`. Nothing is replaced unless the block succeeds."""
        if self.path.exists() and self.path.is_dir() != self._is_folder:
            raise UsageError(f"--output={self.path} exists and is {'a folder' if self.path.is_dir() else 'a file'}.")
        require_writable("--output", self._folder)
        if self._is_folder:  # The names are not known yet, but a repeated command will write the same ones.
            same_command = filter(self._is_same_command, read_ledger(self._folder))
            self.require_free([name for result in same_command for name in result.sha256])
        else:
            self.require_free([self.path.name])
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
        known_digests: dict[str, set[str]] = {}
        for result in earlier:
            if result.mode == self._result.mode:
                for name, digest in result.sha256.items():
                    known_digests.setdefault(name, set()).add(digest)
        for name in sorted({*names, *self._stale_files(earlier, names)}):
            self._require_replaceable(self._folder / name, known_digests.get(name, set()))
        new_data_files = [self._folder / name for name in names if name not in known_digests and _is_data(name)]
        for folder in {file.parent for file in new_data_files}:
            self._refuse_adding_to_data(folder, known_digests)

    def protect(self, files: Sequence[Path]) -> None:
        """Adds inputs that no flag names, such as the files that another input refers to."""
        self._inputs += [Path(os.path.realpath(file)) for file in files]
        vars(self).pop("_input_trees", None)

    def refuse_inside(self, folder: str | Path | None) -> None:
        """Refuses an output in a folder whose subfolders are all read as data, where it would be read next time."""
        if folder and self.path.resolve().is_relative_to(Path(folder).expanduser().resolve()):
            raise UsageError(f"--output={self.path} would overwrite or add to the data in {folder}. Choose another.")

    def _require_replaceable(self, file: Path, digests: set[str]) -> None:
        """Refuses to replace an input, or a file that has none of the `digests` that jaxtrain wrote there."""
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
        earlier_names = [name for result in read_ledger(self._folder) for name in result.sha256]
        result_names = {*names, *earlier_names}
        frames = [path for path in map(PurePath, names) if path.stem.isdecimal()]
        overwritten_sequences = {(path.parent, path.suffix) for path in frames if (self._folder / path).exists()}
        for parent, suffix in overwritten_sequences:
            for file in sorted((self._folder / parent).glob(f"*{suffix}")):
                if file.stem.isdecimal() and (parent / file.name).as_posix() not in result_names:
                    raise UsageError(
                        f"{file} would be left among the new frames. Move it away, or choose another --output."
                    )

    def _is_input(self, file: Path, is_earlier_result: bool) -> bool:
        """Returns whether the command reads `file`."""
        real_path = Path(os.path.realpath(file))
        enclosing_inputs = [path for path in self._input_trees if real_path.is_relative_to(path)]
        if not is_earlier_result:
            return bool(enclosing_inputs)
        # An earlier result may lie in a folder that is read, as scores do in a run folder, and not be read itself.
        output = self.path.resolve()
        for path in enclosing_inputs:
            if path == real_path or output in path.parents:
                return True
            # When predict writes into the folder that it reads, it only reads the data files there.
            if path == output and (_is_data(file.name) or self._result.mode != "predict"):
                return True
        return False

    def _refuse_adding_to_data(self, folder: Path, result_names: Collection[str]) -> None:
        """Refuses to add data files to a folder of input that has some which are not earlier results."""
        data_files = (path for path in folder.glob("[!.]*") if _is_data(path.name))
        has_users_data = any(path.relative_to(self._folder).as_posix() not in result_names for path in data_files)
        if has_users_data and any(folder.resolve().is_relative_to(path) for path in self._input_trees):
            raise UsageError(f"Writing into {folder} would overwrite or add to the input. Choose another --output.")

    @cached_property
    def _input_trees(self) -> set[Path]:
        """The inputs, and the targets of the symbolic links inside them."""
        link_targets = {
            Path(os.path.realpath(entry.path))
            for path in self._inputs
            for _, entries in walk(path)
            for entry in entries
            if entry.is_symlink()
        }
        return {*self._inputs, *link_targets}

    def _is_same_command(self, earlier: Result) -> bool:
        return replace(earlier, sha256={}) == self._result

    def _stale_files(self, earlier: Iterable[Result], names: Collection[str]) -> set[str]:
        """Returns the files to delete: the rest of each earlier result that a new one with these names supersedes."""
        new = self._result
        new_names = set(names)

        def is_superseded(old: Result) -> bool:
            if new.source and self._is_same_command(old):
                return True
            overlaps = old.mode == new.mode and not new_names.isdisjoint(old.sha256)
            redoes_only_a_part = bool(old.source and new.source) and Path(old.source) in Path(new.source).parents
            return overlaps and not redoes_only_a_part

        return {name for old in earlier if is_superseded(old) for name in old.sha256} - new_names

    @contextmanager
    def _staging_folder(self) -> Iterator[Path]:
        """Yields an empty folder inside the output folder, so that placing a file is a rename."""
        new_folders = [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
        with ExitStack() as stack:
            stack.callback(_remove_if_empty, new_folders)
            self._folder.mkdir(parents=True, exist_ok=True)
            with _try_lock(self._folder):
                self._remove_abandoned_staging_folders()
                hidden = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=self._folder))
                stack.enter_context(_try_lock(hidden))
                stack.callback(shutil.rmtree, hidden, ignore_errors=True)
            (hidden / "files").mkdir()
            yield hidden / "files"

    def _remove_abandoned_staging_folders(self) -> None:
        """Removes what killed commands left behind. A command that is still running holds the lock of its folder."""
        for leftover in self._folder.glob(f"{_STAGING_PREFIX}*"):
            with suppress(FileNotFoundError), _try_lock(leftover, wait=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(leftover)

    def _place(self, staging: Path) -> None:
        """Moves the staged files into the output folder, deletes the stale ones, and updates the ledger."""
        new = replace(self._result, sha256={name: _sha256(staging / name) for name in files_below(staging)})
        with _try_lock(self._folder):
            try:
                self.require_free(new.sha256)
                self._refuse_mixing_sequences(new.sha256)
            except UsageError as refusal:
                rescued = shutil.move(staging, tempfile.mkdtemp(prefix="jaxtrain-"))
                raise UsageError(f"{refusal} The new result is in {rescued}.") from None
            earlier = read_ledger(self._folder)
            stale = self._stale_files(earlier, new.sha256)
            # Until all files have moved, the ledger lists both versions, so a kill makes none of them look edited.
            _write_ledger(self._folder, [*earlier, new])
            for name in stale:
                (self._folder / name).unlink(missing_ok=True)
                _remove_if_empty(self._folder / parent for parent in PurePath(name).parents[:-1])
            for name in new.sha256:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staging / name, self._folder / name)
            replaced = stale | new.sha256.keys()
            remaining = [old.without(replaced) for old in earlier]
            _write_ledger(self._folder, [result for result in (*remaining, new) if result.sha256])


def _is_data(name: str) -> bool:
    return name.lower().endswith(_DATA_SUFFIXES)


def _remove_if_empty(folders: Iterable[Path]) -> None:
    """Removes the folders in turn, and stops at the first that is not empty."""
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
