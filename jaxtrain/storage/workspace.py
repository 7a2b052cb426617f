"""A trainer's exclusive access to its run folder and its mirror. Only the first process opens them."""

import logging
import socket
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.errors import LeaseLost, UsageError, join_first_few, require_writable
from jaxtrain.paths import absolute, as_path, children, explain_bucket_errors, files_below, is_remote, remove_tree
from jaxtrain.storage.checkpoint import Checkpoint
from jaxtrain.storage.checkpoint_manager import CheckpointManager, saved_steps
from jaxtrain.storage.lease import Lease
from jaxtrain.storage.locks import lock_folder
from jaxtrain.storage.mirror import Mirror
from jaxtrain.storage.run_folder import RUN_FILES, RunFolder
from jaxtrain.storage.run_record import RunRecord, SavedRun

log = logging.getLogger(__name__)


def _choose_mirror(workdir: Path, setting: str) -> Path | None:
    """Returns where a run is mirrored, given its `checkpoint.mirror`. A run in a bucket is mirrored to that bucket."""
    mirror = as_path(setting) if setting else None
    if is_remote(workdir):
        if mirror not in (None, workdir):
            raise UsageError(f"A run in a bucket takes no checkpoint.mirror, and {mirror} is set. Set it to nothing.")
        return workdir
    if mirror is None:
        return None
    if mirror.resolve() == workdir.resolve():
        return None  # The mirror of a run is itself a run folder, which can be resumed where it is.
    if mirror.resolve().is_relative_to(workdir.resolve()):
        raise UsageError(f"checkpoint.mirror={mirror} is inside the run folder. Choose a place outside it.")
    if not is_remote(mirror) and workdir.resolve().is_relative_to(mirror.resolve()):
        raise UsageError(f"checkpoint.mirror={mirror} contains the run folder. Choose an empty folder.")
    return mirror


def _has_content(path: Path) -> bool:
    return any(files_below(path)) if path.is_dir() else path.exists()


class Workspace(ExitStack):
    """A run folder and its mirror, as a context manager that releases their locks at its end.

    A run in a bucket works in a temporary folder, with the bucket as its mirror.

    Attributes:
      name: the `--workdir`, for messages.
      folder: the local folder that training writes to.
      checkpoints: the run's checkpoints, in that folder and in the mirror.
    """

    def __init__(self, workdir: Path, config: ConfigDict):
        super().__init__()
        self.name = str(workdir)
        self._location = str(absolute(workdir))
        self._in_bucket = is_remote(workdir)
        self._locked_paths: set[Path] = set()
        self._inherited_steps: list[int] = []

        mirror_path = _choose_mirror(workdir, config.checkpoint.mirror)
        if self._in_bucket:
            workdir = Path(tempfile.mkdtemp(prefix="jaxtrain-"))
            self.push(self._remove_temporary_folder)
        self.folder = RunFolder(workdir)
        mirror = Mirror(self.folder, RunFolder(mirror_path)) if mirror_path else None
        self.checkpoints = CheckpointManager(self.folder, mirror, config.checkpoint.keep, config.checkpoint.keep_every)
        self._places = [self.folder, mirror.folder] if mirror else [self.folder]

    def _remove_temporary_folder(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        """Keeps the folder if it has the only copy of the last checkpoint."""
        if isinstance(error, LeaseLost) or not self.checkpoints.is_ahead_of_mirror:
            remove_tree(self.folder.path)
            return
        log.warning(
            "Steps that %s lacks are kept. Upload them with: --workdir=%s --config.checkpoint.mirror=%s --overwrite",
            *(self.name, self.folder.path, self.name),
        )

    def require_ownership(self) -> None:
        """Raises `LeaseLost` if another trainer has taken over. An outage of the mirror does not stop training."""
        if self.checkpoints.lease:
            self.checkpoints.lease.require_held()
        if self.checkpoints.mirror and self.checkpoints.mirror.lease:
            self.checkpoints.mirror.lease.raise_if_lost()

    def open(self, take_over_mirror: bool = False) -> SavedRun | None:
        """Locks and returns the run that is here or in the mirror, whichever has got further.

        For a new run this returns None, and creates no folder yet.
        """
        for place, setting in zip(self._places, ("--workdir", "checkpoint.mirror"), strict=False):
            if not is_remote(place.path):
                require_writable(setting, place.path)
            with explain_bucket_errors(place.path):
                self._refuse_foreign_files(place, is_mirror=place is not self.folder and not self._in_bucket)
        started = [place for place in self._places if place.config_file.exists()]
        for place in started:
            self._lock(place)
        runs = {
            place: SavedRun(place.read_config(), place.read_record(), saved_steps(place.checkpoints))
            for place in started
        }
        mirror = self.checkpoints.mirror
        if mirror and mirror.folder in runs and not self._in_bucket:
            self._require_own_mirror(mirror.folder, runs[mirror.folder].record, runs.get(self.folder), take_over_mirror)
        return max(runs.values(), key=lambda run: max(run.steps, default=-1), default=None)

    def _refuse_foreign_files(self, place: RunFolder, is_mirror: bool) -> None:
        """Refuses a folder without a run if training would overwrite files in it. A new mirror must be empty."""
        if place.config_file.exists():
            return
        names = [path.name for path in children(place.path) if not path.name.startswith(".") and _has_content(path)]
        if is_mirror and names:
            raise UsageError(
                f"checkpoint.mirror={place.path} holds {join_first_few(names)}, and is no mirror of a run. "
                "Choose an empty folder."
            )
        if taken := [name for name in names if name in RUN_FILES]:
            raise UsageError(
                f"{place.path} is not a run folder, and a run would overwrite its {join_first_few(taken)}. "
                "Choose another --workdir."
            )

    def _require_own_mirror(self, mirror: RunFolder, owner: RunRecord, local: SavedRun | None, take_over: bool) -> None:
        """Refuses a mirror that another run, or another copy of this run, writes to. `owner` is the mirror's record."""
        if local and local.record.id != owner.id:
            raise UsageError(
                f"checkpoint.mirror={mirror.path} belongs to another run, {owner.folder or 'an earlier one'}. "
                "Choose an empty folder."
            )
        if take_over or owner.folder == self._location:
            return
        if local and not owner.folder:
            # Format 1 names no owner, so this may be a copy of the run that wrote those checkpoints.
            self._inherited_steps = saved_steps(mirror.checkpoints)
            return
        was_moved = local and owner.host == socket.gethostname() and not as_path(owner.folder).exists()
        if not was_moved:
            raise UsageError(
                f"checkpoint.mirror={mirror.path} belongs to the run in {owner.folder or 'another folder'}. "
                "Give this run another mirror, "
                "or none with --config.checkpoint.mirror=. If that run is to go on here instead, add --overwrite."
            )

    def new_record(self, saved: SavedRun | None) -> RunRecord:
        """Returns the saved run's record, or a new one, with this place as its home."""
        record = saved.record if saved else RunRecord(id=uuid.uuid4().hex)
        return replace(
            record,
            folder=self._location,
            host=socket.gethostname(),
            started_from=str(Path.cwd()),
            kept_steps=sorted({*record.kept_steps, *self._inherited_steps}),
        )

    def newest_checkpoint(self) -> Checkpoint | None:
        """Reads the newest intact checkpoint. If only the mirror has it, the mirror's reports are fetched too."""
        if self.checkpoints.paths():
            self._lock_all()
        checkpoint = self.checkpoints.newest()
        if checkpoint and self.checkpoints.mirror and checkpoint.path.parent != self.folder.checkpoints:
            self.checkpoints.mirror.pull_reports()
        return checkpoint

    def claim(self, config: ConfigDict, record: RunRecord) -> None:
        """Writes `config.json`, which makes the folder and its mirror this run's."""
        is_new = self.folder.path not in self._locked_paths
        self._lock_all()
        if is_new and saved_steps(self.folder.checkpoints):
            raise UsageError(f"Another trainer has used {self.name} meanwhile. Run the command again.")
        self.folder.write_config(config, record)
        if self.checkpoints.mirror:
            self.checkpoints.mirror.push_config()

    def _lock_all(self) -> None:
        for place in self._places:
            self._lock(place)

    def _lock(self, place: RunFolder) -> None:
        if place.path in self._locked_paths:
            return
        lease = self.enter_context(Lease(place.path) if is_remote(place.path) else lock_folder(place.path))
        if self.checkpoints.mirror and place is self.checkpoints.mirror.folder:
            self.checkpoints.mirror.lease = lease
        else:
            self.checkpoints.lease = lease
        self._locked_paths.add(place.path)
