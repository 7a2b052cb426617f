"""A run's checkpoints over time, in its folder and in its mirror: adding, rotating, and finding one to trust."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from jaxtrain.errors import UsageError
from jaxtrain.paths import children, is_remote, remove_tree
from jaxtrain.storage.checkpoint import (
    MANIFEST,
    Arrays,
    Checkpoint,
    DamagedCheckpoint,
    copy_checkpoint,
    ranking,
    read_checkpoint,
    write_checkpoint,
)
from jaxtrain.storage.mirror import Mirror
from jaxtrain.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
_SCRATCH = ".unfinished"  # What is being written or deleted. A kill therefore leaves no half checkpoint under a step.


def saved_steps(folder: Path) -> list[int]:
    """In ascending order. A bucket cannot rename, so there only the manifest says that a checkpoint is complete."""
    found = (path for path in children(folder) if path.name.isdecimal())
    return sorted(int(path.name) for path in found if not is_remote(path) or (path / MANIFEST).exists())


def _set_aside(path: Path, why: str) -> Path:
    names = (path.with_name(f"{path.name}.{why}{f'-{number}' if number else ''}") for number in count())
    return path.rename(next(name for name in names if not name.exists()))


def _delete(path: Path) -> None:
    if is_remote(path):
        (path / MANIFEST).unlink(missing_ok=True)
    remove_tree(path if is_remote(path) else path.rename(path.with_name(_SCRATCH)))


@dataclass
class CheckpointManager:
    folder: RunFolder
    mirror: Mirror | None = None
    keep: int = 1
    keep_every: int = 0
    best_steps: Collection[int] = ()
    kept_steps: Collection[int] = ()

    def paths(self) -> list[Path]:
        """Newest first, and of one step the local one first."""
        places = [self.folder.checkpoints, *([self.mirror.folder.checkpoints] if self.mirror else [])]
        found = [place / str(step) for place in places for step in saved_steps(place)]
        return sorted(found, key=lambda path: -int(path.name))

    def add(self, step: int, arrays: Arrays, progress: dict[str, Any]) -> None:
        """Older checkpoints go only once this one is whole."""
        scratch = self.folder.checkpoints / _SCRATCH
        remove_tree(scratch)
        try:
            scratch.mkdir(parents=True)
            write_checkpoint(scratch / str(step), arrays, progress)
            (scratch / str(step)).rename(self.folder.checkpoints / str(step))
        finally:
            remove_tree(scratch)
        best = {step for step, _ in ranking(progress)}
        # One that could not be saved displaces none.
        self.best_steps = best if best <= {*saved_steps(self.folder.checkpoints)} else {*best, *self.best_steps}
        self._rotate(self.folder.checkpoints)

    def upload(self) -> None:
        """Brings the mirror up to date, with whatever earlier uploads failed to deliver."""
        if self.mirror is None:
            return
        self.mirror.push_reports()
        place = self.mirror.folder.checkpoints
        for step in sorted({*saved_steps(self.folder.checkpoints)} - {*saved_steps(place)}, reverse=True):
            draft = place / (str(step) if is_remote(place) else _SCRATCH)
            remove_tree(draft)
            copy_checkpoint(self.folder.checkpoints / str(step), draft)
            if not is_remote(place):
                draft.rename(place / str(step))
        self._rotate(place)

    def _rotate(self, place: Path) -> None:
        for step in saved_steps(place)[: -self.keep]:
            if step not in (*self.best_steps, *self.kept_steps) and not (
                self.keep_every and step % self.keep_every == 0
            ):
                remove_tree(place / _SCRATCH)
                _delete(place / str(step))

    def newest(self, before: int | None = None) -> Checkpoint | None:
        """The newest sound checkpoint, or None if there never was one. Those newer than it are moved aside.

        With `before`, the newest from before that step or, if none is, the oldest.
        """
        paths = self.paths()
        earlier = [path for path in paths if before is None or int(path.name) < before]
        damaged = {}
        for path in earlier + [path for path in paths[::-1] if path not in earlier]:
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint as damage:
                damaged[path] = damage
                continue
            for other in paths:
                if other in damaged:
                    log.warning("%s It is now %s.", damaged[other], _set_aside(other, "damaged"))
                elif int(other.name) > checkpoint.step:
                    _set_aside(other, "diverged")
            self.best_steps = {step for step, _ in ranking(checkpoint.progress)}
            return checkpoint
        if damaged:  # They stay in place, so that running the command again does not start over either.
            reasons = "".join(f"\n  {damage}" for damage in damaged.values())
            raise UsageError(f"No checkpoint is sound. Restore one from a copy, or start in a new --workdir.{reasons}")
        return None
