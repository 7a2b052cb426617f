"""Writing and reading one checkpoint. This is the only module that uses orbax.

A checkpoint holds the state as one flat dict of named arrays, and the host's progress as JSON. It therefore does not
depend on the devices that wrote it. The optimiser's arrays are named by their path in optax's state, so a changed chain
needs a migration. A manifest lists every file's SHA-256, because orbax does not notice a flipped bit.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.paths import explain_bucket_errors, files_below, is_remote, write_atomically, write_in_place
from jaxtrain.storage.run_folder import FORMAT_VERSION, require_known_format
from jaxtrain.trees import Tree, named_leaves, with_leaves

MANIFEST = "manifest.json"
Arrays = dict[str, np.ndarray]


class DamagedCheckpoint(UsageError):
    """A checkpoint's files are missing, or do not match its manifest."""

    def __init__(self, path: Path, reason: str):
        super().__init__(f"The checkpoint {path} is damaged: {reason}.")


class Checkpoint(NamedTuple):
    """A checkpoint that has been verified and read into host memory."""

    path: Path
    arrays: Arrays
    progress: dict[str, Any]  # The JSON part: the ranking, the rollbacks and the hooks' states.

    @property
    def step(self) -> int:
        return int(self.arrays["step"])

    def state(self, template: Tree) -> Tree:
        """Returns the arrays in the structure of `template`, whose names and shapes they must have."""
        expected_shapes = {name: leaf.shape for name, leaf in named_leaves(template).items()}
        saved_shapes = {name: array.shape for name, array in self.arrays.items()}
        if differing := sorted({name for name, _ in expected_shapes.items() ^ saved_shapes.items()}):
            raise UsageError(
                f"{self.path} does not fit this config: {join_first_few(differing)} differ. Use a new --workdir."
            )
        return with_leaves(template, self.arrays)

    def variables(self, averaged: bool) -> Arrays:
        """Returns the variables, or their EMA, by dotted name. The result is empty if the run kept no such EMA."""
        prefix = "ema.average." if averaged else "variables."
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}


def read_ranking(progress: dict[str, Any]) -> list[tuple[int, float]]:
    """Returns the best steps with their scores, best first, from a checkpoint's JSON part."""
    return [(entry["step"], entry["value"]) for entry in progress["ranking"]]


def _checkpointer() -> ocp.Checkpointer:
    """Returns a checkpointer for this process alone. It holds the whole state, so it needs none of the others."""
    solo = ocp.options.MultiprocessingOptions(jax.process_index(), active_processes={jax.process_index()})
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=solo),
        state=ocp.PyTreeCheckpointHandler(multiprocessing_options=solo, use_compression=False),
        progress=ocp.JsonCheckpointHandler(multiprocessing_options=solo),
    )
    return ocp.Checkpointer(handler, multiprocessing_options=solo)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_checkpoint(path: Path, arrays: Arrays, progress: dict[str, Any]) -> None:
    """Writes a checkpoint into a new local folder. All of it is on the disk when this returns."""
    with _checkpointer() as writer:
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), progress=ocp.args.JsonSave(progress))
        writer.save(path.resolve(), items)
    digests = {}
    for name in files_below(path):
        _flush_to_disk(path / name)
        digests[name] = _sha256(path / name)
    (path / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "sha256": digests}, indent=2))
    _flush_to_disk(path / MANIFEST)


def copy_checkpoint(source: Path, target: Path, before_write: Callable[[], None] = lambda: None) -> None:
    """Copies a checkpoint with its manifest last, so that a copy that has a manifest is complete."""
    for name in sorted(files_below(source), key=lambda name: name == MANIFEST):
        before_write()
        write = write_atomically if name == MANIFEST else write_in_place
        write(target / name, source / name)


def _verify(path: Path, origin: Path) -> None:
    """Checks the files in `path` against their manifest. Errors name `origin`, of which `path` may be a local copy."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
        digests = dict(manifest["sha256"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpoint(origin, f"its {MANIFEST} is missing or unreadable") from error
    present = set(files_below(path))
    damaged = [name for name, digest in digests.items() if name not in present or _sha256(path / name) != digest]
    if damaged:
        raise DamagedCheckpoint(origin, f"{join_first_few(damaged, 2)} is missing or fails its checksum")
    require_known_format(origin, version)


def read_checkpoint(path: Path) -> Checkpoint:
    """Verifies and reads a checkpoint, from a local folder or a bucket."""
    with tempfile.TemporaryDirectory() as scratch, _checkpointer() as reader:
        if is_remote(path):
            local = Path(scratch)
            with explain_bucket_errors(path):
                copy_checkpoint(path, local)
        else:
            local = path.resolve()
        _verify(local, path)
        items = ocp.args.Composite(state=ocp.args.PyTreeRestore(), progress=ocp.args.JsonRestore())
        restored = reader.restore(local, items)
    return Checkpoint(path, restored.state, restored.progress)
