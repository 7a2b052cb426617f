"""Rotating checkpoints. The only module that knows orbax.

A checkpoint holds the state as one flat dict of named arrays, and the host's progress as JSON. It therefore depends
neither on the devices that wrote it nor on the classes of optax.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxtrain.engine.state import TrainState
from jaxtrain.errors import UsageError, some
from jaxtrain.trees import named_leaves, with_leaves


class Checkpoint(NamedTuple):
    path: Path
    arrays: dict[str, np.ndarray]
    progress: dict[str, Any]  # `best_step`, and each hook's state under `hooks`.

    def state(self, template: TrainState) -> TrainState:
        expected = {name: leaf.shape for name, leaf in named_leaves(template).items()}
        found = {name: array.shape for name, array in self.arrays.items()}
        if differing := sorted({name for name, _ in expected.items() ^ found.items()}):
            raise UsageError(f"{self.path} does not fit this config: {some(differing)} differ. Use a new --workdir.")
        return with_leaves(template, self.arrays)

    def variables(self, averaged: bool) -> dict[str, np.ndarray]:
        """The variables by name. Empty if the average is asked for and the run kept none."""
        prefix = "ema.average." if averaged else "variables."
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}


def saved_steps(folder: Path) -> list[int]:
    """In ascending order. A save that is unfinished has another name."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
            items = ocp.args.Composite(state=ocp.args.PyTreeRestore(), progress=ocp.args.JsonRestore())
            restored = reader.restore(path.resolve(), items)
    except Exception as error:  # orbax reports a damaged file as a bare Exception.
        raise UsageError(f"Cannot read the checkpoint {path}: {str(error).splitlines()[0]}") from error
    return Checkpoint(path, restored.state, restored.progress)


class _KeepBest(ocp.checkpoint_managers.PreservationPolicy):
    step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step == self.step for checkpoint in checkpoints]


class CheckpointWriter:
    """Saves in the background. Only after a save is complete are all but the latest `keep` and the best removed."""

    def __init__(self, folder: Path, keep: int):
        self._best = _KeepBest()
        policies = ocp.checkpoint_managers
        policy = policies.AnyPreservationPolicy([policies.LatestN(keep), self._best])
        options = ocp.CheckpointManagerOptions(preservation_policy=policy, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, step: int, state: TrainState, progress: dict[str, Any]) -> None:
        self._best.step = progress["best_step"]
        # Copied, because the next step reuses the state's buffers while this is being written.
        arrays = {name: np.array(leaf) for name, leaf in jax.device_get(named_leaves(state)).items()}
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), progress=ocp.args.JsonSave(progress))
        self._manager.save(step, args=items, force=True)

    def close(self) -> None:
        """Waits for the save in flight, and raises if it failed."""
        self._manager.close()
