"""A run's checkpoints in its folder and in its mirror: adding them, rotating them, and finding an intact one."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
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
    read_checkpoint,
    read_ranking,
    write_checkpoint,
)
from jaxtrain.storage.lease import Lease
from jaxtrain.storage.mirror import Mirror
from jaxtrain.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
# A checkpoint has this name while it is written or deleted, so a kill never leaves half of one under a step's number.
_SCRATCH = ".unfinished"


def saved_steps(folder: Path) -> list[int]:
    """Returns the steps of the complete checkpoints in a `checkpoints` folder, in ascending order."""
    paths = [path for path in children(folder) if path.name.isdecimal()]
    if is_remote(folder):  # A bucket cannot rename, so there only the manifest says that a checkpoint is complete.
        paths = [path for path in paths if (path / MANIFEST).exists()]
    return sorted(int(path.name) for path in paths)


def _ranked_steps(progress: dict[str, Any]) -> set[int]:
    return {step for step, _ in read_ranking(progress)}


@dataclass
class CheckpointManager:
    """The checkpoints of one run.

    Attributes:
      folder: the local run folder.
      mirror: where the checkpoints are copied to, if anywhere.
      keep: how many of the latest checkpoints survive rotation.
      keep_every: the multiples of this step are never deleted, unless it is 0.
      best_steps: the steps that are kept for as long as they have the best scores.
      kept_steps: further steps that are never deleted.
      lease: the local folder's lease, on a file system without `flock`.
      is_ahead_of_mirror: whether a checkpoint was added since the last complete upload.
    """

    folder: RunFolder
    mirror: Mirror | None = None
    keep: int = 1
    keep_every: int = 0
    best_steps: Collection[int] = ()
    kept_steps: Collection[int] = ()
    lease: Lease | None = None
    is_ahead_of_mirror: bool = False

    def paths(self) -> list[Path]:
        """Lists all checkpoints, newest first. A local one comes before the mirror's copy of it."""
        folders = [self.folder.checkpoints]
        if self.mirror:
            folders.append(self.mirror.folder.checkpoints)
        paths = [folder / str(step) for folder in folders for step in saved_steps(folder)]
        return sorted(paths, key=lambda path: -int(path.name))

    def add(self, step: int, arrays: Arrays, progress: dict[str, Any]) -> None:
        """Writes a local checkpoint, and deletes older ones only once it is complete."""
        scratch = self.folder.checkpoints / _SCRATCH
        self._require_lease(scratch)
        remove_tree(scratch)
        try:
            scratch.mkdir(parents=True)
            write_checkpoint(scratch / str(step), arrays, progress)
            self._require_lease(scratch)
            (scratch / str(step)).rename(self.folder.checkpoints / str(step))
        finally:
            remove_tree(scratch)
        self.is_ahead_of_mirror = True
        best_steps = _ranked_steps(progress)
        if not best_steps.issubset(saved_steps(self.folder.checkpoints)):
            best_steps.update(self.best_steps)  # A best step whose save failed must not displace the earlier best.
        self.best_steps = best_steps
        self._rotate(self.folder.checkpoints)

    def upload(self) -> None:
        """Brings the mirror up to date, including whatever earlier uploads failed to deliver."""
        if self.mirror is None:
            return
        self.mirror.push_reports()
        target = self.mirror.folder.checkpoints
        missing_steps = set(saved_steps(self.folder.checkpoints)) - set(saved_steps(target))
        # The best ones go first, so that no checkpoint in the mirror ranks a step that the mirror lacks.
        for step in sorted(missing_steps, key=lambda step: (not self._is_protected(step), -step)):
            draft = target / (str(step) if is_remote(target) else _SCRATCH)
            self._require_lease(draft)
            remove_tree(draft)
            copy_checkpoint(self.folder.checkpoints / str(step), draft, partial(self._require_lease, draft))
            if not is_remote(target):
                draft.rename(target / str(step))
        self.is_ahead_of_mirror = False
        self._rotate(target)

    def _rotate(self, folder: Path) -> None:
        for step in saved_steps(folder)[: -self.keep]:
            if not self._is_protected(step):
                self._delete(folder / str(step))

    def _require_lease(self, checkpoint: Path) -> None:
        is_local = checkpoint.parent == self.folder.checkpoints
        if lease := self.mirror.lease if self.mirror and not is_local else self.lease:
            lease.require_held()

    def _delete(self, path: Path) -> None:
        """Deletes a checkpoint. Its first action makes it stop counting as one, in case the process is killed."""
        self._require_lease(path)
        if is_remote(path):
            (path / MANIFEST).unlink(missing_ok=True)
            remove_tree(path)
        else:
            remove_tree(path.with_name(_SCRATCH))
            remove_tree(path.rename(path.with_name(_SCRATCH)))

    def _set_aside(self, path: Path, reason: str) -> Path:
        """Renames a checkpoint to `STEP.REASON`, with a number if that name is taken, and returns its new path."""
        target = path.with_name(f"{path.name}.{reason}")
        numbers = count(1)
        while target.exists():
            target = path.with_name(f"{path.name}.{reason}-{next(numbers)}")
        self._require_lease(path)
        if not is_remote(path):
            return path.rename(target)
        copy_checkpoint(path, target)
        self._delete(path)
        return target

    def _is_protected(self, step: int) -> bool:
        is_milestone = self.keep_every > 0 and step % self.keep_every == 0
        return is_milestone or step in self.best_steps or step in self.kept_steps

    def newest(self, before: int | None = None) -> Checkpoint | None:
        """Reads the newest intact checkpoint, and sets the newer ones aside. Returns None if there never was one.

        With `before`, it reads the newest from before that step or, if there is none, the oldest.
        """
        paths = self.paths()
        earlier = [path for path in paths if before is None or int(path.name) < before]
        later_from_oldest = [path for path in reversed(paths) if path not in earlier]
        damaged = {}
        for path in earlier + later_from_oldest:
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint as damage:
                damaged[path] = damage
                continue
            for other in paths:
                if other in damaged:
                    new_path = self._set_aside(other, "damaged")
                    log.warning("%s It is now %s.", damaged[other], new_path)
                elif int(other.name) > checkpoint.step:
                    self._set_aside(other, "diverged")
            self.best_steps = _ranked_steps(checkpoint.progress)
            return checkpoint
        if damaged:  # They stay in place, so that running the command again does not start over either.
            reasons = "".join(f"\n  {damage}" for damage in damaged.values())
            raise UsageError(f"No checkpoint is sound. Restore one from a copy, or start in a new --workdir.{reasons}")
        return None
