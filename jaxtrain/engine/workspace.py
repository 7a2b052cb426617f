"""A trainer's hold on its run folder, and where it goes on from. Only the first process has one that is in use."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.engine.archive import Archive, saved_steps
from jaxtrain.engine.checkpoint import Checkpoint
from jaxtrain.engine.checks import check_resume
from jaxtrain.engine.locks import leased, locked
from jaxtrain.engine.mirror import Mirror
from jaxtrain.engine.run_folder import RunFolder
from jaxtrain.engine.task import Task
from jaxtrain.errors import UsageError, require_writable
from jaxtrain.paths import as_path, is_remote

log = logging.getLogger(__name__)


class Workspace(ExitStack):
    """A run in a bucket works in a temporary folder, with the bucket as its mirror."""

    def __init__(self, workdir: Path, config: ConfigDict):
        super().__init__()
        self.name, self.config, self._held = str(workdir), config, set[Path]()
        remote = as_path(config.checkpoint.mirror) if config.checkpoint.mirror else None
        if is_remote(workdir) and remote not in (None, workdir):
            raise UsageError(f"A run in a bucket takes no checkpoint.mirror, and {remote} is set. Set it to nothing.")
        if is_remote(workdir):
            workdir, remote = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="jaxtrain-"))), workdir
        elif remote and remote.resolve() == workdir.resolve():
            remote = None  # The mirror of a run is itself a run folder, which can be resumed where it is.
        elif remote and remote.resolve().is_relative_to(workdir.resolve()):
            raise UsageError(f"checkpoint.mirror={remote} is inside the run folder. Choose a place outside it.")
        self.folder = RunFolder(workdir)
        mirror = Mirror(self.folder, RunFolder(remote)) if remote else None
        self.archive = Archive(self.folder, mirror, config.checkpoint.keep, config.checkpoint.keep_every)
        self._places = [self.folder, *([mirror.folder] if mirror else [])]

    def resume_point(self, task: Task) -> Checkpoint | None:
        """The newest sound checkpoint, once the config is known to continue its run. A new run gets no folder yet."""
        for place, setting in zip(self._places, ("--workdir", "checkpoint.mirror"), strict=False):
            if not is_remote(place.path):
                require_writable(setting, place.path)
            if place.config_file.exists():
                self._hold(place)
                place.read_config()  # Refuses a newer format.
        if trained := [place for place in self._places if saved_steps(place.checkpoints)]:
            self.claim()
        for place in trained:
            check_resume(place, task, self.config)
        if (checkpoint := self.archive.newest()) is None:
            return None
        if self.archive.mirror and checkpoint.path.parent != self.folder.checkpoints:
            self.archive.mirror.pull_reports()
        self.archive.upload()
        return checkpoint

    def claim(self) -> None:
        for place in self._places:
            self._hold(place)

    def _hold(self, place: RunFolder) -> None:
        if place.path not in self._held:
            self.enter_context(leased(place.path) if is_remote(place.path) else locked(place.path))
            self._held.add(place.path)
