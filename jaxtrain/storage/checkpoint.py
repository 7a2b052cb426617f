"""One checkpoint. The only module that knows orbax.

A checkpoint holds the state as one flat dict of named arrays, and the host's progress as JSON. It therefore does not
depend on the devices that wrote it. The optimiser's arrays are named by their path in optax's state, so a changed chain
needs a migration. A manifest lists every file's SHA-256, because orbax restores a flipped bit without a word.
"""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxtrain.errors import UsageError, some
from jaxtrain.paths import files_below, is_remote, write_atomically
from jaxtrain.storage.run_folder import FORMAT_VERSION, require_known_format
from jaxtrain.trees import Tree, named_leaves, with_leaves

MANIFEST = "manifest.json"
Arrays = dict[str, np.ndarray]


class DamagedCheckpoint(UsageError):
    def __init__(self, path: Path, reason: str):
        super().__init__(f"The checkpoint {path} is damaged: {reason}.")


class Checkpoint(NamedTuple):
    path: Path
    arrays: Arrays
    progress: dict[str, Any]  # As `Save` writes it: the ranking, the rollbacks and the hooks' states.

    @property
    def step(self) -> int:
        return int(self.arrays["step"])

    def state(self, template: Tree) -> Tree:
        expected = {name: leaf.shape for name, leaf in named_leaves(template).items()}
        found = {name: array.shape for name, array in self.arrays.items()}
        if differing := sorted({name for name, _ in expected.items() ^ found.items()}):
            raise UsageError(f"{self.path} does not fit this config: {some(differing)} differ. Use a new --workdir.")
        return with_leaves(template, self.arrays)

    def variables(self, averaged: bool) -> Arrays:
        """The variables by name. Empty if the average is asked for and the run kept none."""
        prefix = "ema.average." if averaged else "variables."
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}


def ranking(progress: dict[str, Any]) -> list[tuple[int, float]]:
    """The best steps with their scores, from the best."""
    return [(entry["step"], entry["value"]) for entry in progress["ranking"]]


def _checkpointer() -> ocp.Checkpointer:
    """One process holds the whole state, so it neither waits for the others nor shares the writing."""
    alone = ocp.options.MultiprocessingOptions(jax.process_index(), active_processes={jax.process_index()})
    handlers = {
        "state": ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, use_compression=False),
        "progress": ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    }
    options = ocp.CompositeOptions(multiprocessing_options=alone)
    return ocp.Checkpointer(
        ocp.CompositeCheckpointHandler(composite_options=options, **handlers), multiprocessing_options=alone
    )


def _digest(path: Path, flush: bool = False) -> str:
    with path.open("rb") as file:
        if flush:
            os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checkpoint(path: Path, arrays: Arrays, progress: dict[str, Any]) -> None:
    """Into a new local folder. All of it is on the disk when this returns."""
    with _checkpointer() as writer:
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), progress=ocp.args.JsonSave(progress))
        writer.save(path.resolve(), items)
    digests = {name: _digest(path / name, flush=True) for name in files_below(path)}
    (path / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "sha256": digests}, indent=2))
    _digest(path / MANIFEST, flush=True)


def copy_checkpoint(source: Path, target: Path) -> None:
    """The manifest goes last, so a copy that has one is complete."""
    for name in sorted(files_below(source), key=MANIFEST.__eq__):
        write_atomically(target / name, source / name)


def _verify(path: Path, origin: Path) -> None:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, digests = int(manifest["format_version"]), dict(manifest["sha256"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpoint(origin, f"its {MANIFEST} is missing or unreadable") from error
    present = set(files_below(path))
    if wrong := [name for name, digest in digests.items() if name not in present or _digest(path / name) != digest]:
        raise DamagedCheckpoint(origin, f"{some(wrong, 2)} is missing or fails its checksum")
    require_known_format(origin, version)


def read_checkpoint(path: Path) -> Checkpoint:
    with tempfile.TemporaryDirectory() as scratch, _checkpointer() as reader:
        local = Path(scratch) if is_remote(path) else path.resolve()
        if is_remote(path):
            copy_checkpoint(path, local)
        _verify(local, path)
        restored = reader.restore(
            local, ocp.args.Composite(state=ocp.args.PyTreeRestore(), progress=ocp.args.JsonRestore())
        )
    return Checkpoint(path, restored.state, restored.progress)
