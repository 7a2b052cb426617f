"""A trainer's hold on its run folder and its mirror. Only the first process has one that is in use."""

import socket
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.errors import UsageError, require_writable, some
from jaxtrain.paths import as_path, children, is_remote
from jaxtrain.storage.checkpoint import Checkpoint
from jaxtrain.storage.checkpoint_manager import CheckpointManager, saved_steps
from jaxtrain.storage.locks import Lease, locked
from jaxtrain.storage.mirror import Mirror
from jaxtrain.storage.run_folder import RUN_FILES, RunFolder
from jaxtrain.storage.run_record import RunRecord, SavedRun


class Workspace(ExitStack):
    """A run in a bucket works in a temporary folder, with the bucket as its mirror."""

    def __init__(self, workdir: Path, config: ConfigDict):
        super().__init__()
        self.name, self._held = str(workdir), set[Path]()
        self._location = str(workdir if is_remote(workdir) else workdir.resolve())
        self._in_bucket = is_remote(workdir)
        self._inherited_steps: list[int] = []
        remote = as_path(config.checkpoint.mirror) if config.checkpoint.mirror else None
        if is_remote(workdir) and remote not in (None, workdir):
            raise UsageError(f"A run in a bucket takes no checkpoint.mirror, and {remote} is set. Set it to nothing.")
        if is_remote(workdir):
            workdir, remote = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="jaxtrain-"))), workdir
        elif remote and remote.resolve() == workdir.resolve():
            remote = None  # The mirror of a run is itself a run folder, which can be resumed where it is.
        elif remote and remote.resolve().is_relative_to(workdir.resolve()):
            raise UsageError(f"checkpoint.mirror={remote} is inside the run folder. Choose a place outside it.")
        elif remote and not is_remote(remote) and workdir.resolve().is_relative_to(remote.resolve()):
            raise UsageError(f"checkpoint.mirror={remote} contains the run folder. Choose an empty folder.")
        self.folder = RunFolder(workdir)
        mirror = Mirror(self.folder, RunFolder(remote)) if remote else None
        self.checkpoints = CheckpointManager(self.folder, mirror, config.checkpoint.keep, config.checkpoint.keep_every)
        self._places = [self.folder, *([mirror.folder] if mirror else [])]

    def open(self, take_over_mirror: bool = False) -> SavedRun | None:
        """Locks and returns the run that is here or in the mirror. A new run has none, and gets no folder yet."""
        for place, setting in zip(self._places, ("--workdir", "checkpoint.mirror"), strict=False):
            if not is_remote(place.path):
                require_writable(setting, place.path)
            self._refuse_foreign_files(place, is_mirror=place is not self.folder and not self._in_bucket)
        started = [place for place in self._places if place.config_file.exists()]
        for place in started:
            self._hold(place)
        runs = {x: SavedRun(x.read_config(), x.read_record(), saved_steps(x.checkpoints)) for x in started}
        if (mirror := self.checkpoints.mirror) and mirror.folder in runs and not self._in_bucket:
            self._require_own_mirror(mirror.folder, runs[mirror.folder].record, runs.get(self.folder), take_over_mirror)
        return max(runs.values(), key=lambda run: run.steps[-1:], default=None)

    def _refuse_foreign_files(self, place: RunFolder, is_mirror: bool) -> None:
        if place.config_file.exists():
            return
        names = [path.name for path in children(place.path) if not path.name.startswith(".")]
        if is_mirror and names:
            raise UsageError(
                f"checkpoint.mirror={place.path} holds {some(names)}, and is no mirror of a run. "
                "Choose an empty folder."
            )
        if taken := [name for name in names if name in RUN_FILES]:
            raise UsageError(
                f"{place.path} is not a run folder, and a run would overwrite its {some(taken)}. "
                "Choose another --workdir."
            )

    def _require_own_mirror(self, mirror: RunFolder, owner: RunRecord, local: SavedRun | None, take_over: bool) -> None:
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
        record = replace(record, kept_steps=sorted({*record.kept_steps, *self._inherited_steps}))
        return replace(record, folder=self._location, host=socket.gethostname(), started_from=str(Path.cwd()))

    def newest_checkpoint(self) -> Checkpoint | None:
        """Returns the newest sound one. If only the mirror has it, the mirror's reports are fetched too."""
        if self.checkpoints.paths():
            self._hold_all()
        checkpoint = self.checkpoints.newest()
        if checkpoint and self.checkpoints.mirror and checkpoint.path.parent != self.folder.checkpoints:
            self.checkpoints.mirror.pull_reports()
        return checkpoint

    def claim(self, config: ConfigDict, record: RunRecord) -> None:
        """Writes `config.json`, which makes the folder and its mirror this run's."""
        is_new = self.folder.path not in self._held
        self._hold_all()
        if is_new and saved_steps(self.folder.checkpoints):
            raise UsageError(f"Another trainer has used {self.name} meanwhile. Run the command again.")
        self.folder.write_config(config, record)
        if self.checkpoints.mirror:
            self.checkpoints.mirror.push_config()

    def _hold_all(self) -> None:
        for place in self._places:
            self._hold(place)

    def _hold(self, place: RunFolder) -> None:
        if place.path in self._held:
            return
        lease = self.enter_context(Lease(place.path) if is_remote(place.path) else locked(place.path))
        if self.checkpoints.mirror and place is self.checkpoints.mirror.folder:
            self.checkpoints.mirror.lease = lease
        self._held.add(place.path)
