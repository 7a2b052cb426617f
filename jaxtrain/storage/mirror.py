"""A copy of a run folder in a bucket or on another drive."""

from contextlib import suppress

from jaxtrain.paths import children, files_below, write_atomically
from jaxtrain.storage.locks import LEASE, LOCK, Lease
from jaxtrain.storage.run_folder import RunFolder


class Mirror:
    """Moves everything but the checkpoints, which the checkpoint manager looks after."""

    def __init__(self, local: RunFolder, folder: RunFolder):
        self._local, self.folder = local, folder
        self.lease: Lease | None = None
        self._pushed: dict[str, tuple[int, int]] = {}

    def push_config(self) -> None:
        """Copies the file that says whose mirror this is."""
        write_atomically(self.folder.config_file, self._local.config_file)

    def push_reports(self) -> None:
        """Copies the files that changed since the last call."""
        if self.lease:
            self.lease.require_held()
        if not self.folder.config_file.exists():
            self.push_config()
        root = self._local.path
        tops = [path for path in children(root) if path != self._local.checkpoints and path.name not in (LOCK, LEASE)]
        files = [file for top in tops for file in ([top / name for name in files_below(top)] or [top])]
        for file in files:
            with suppress(FileNotFoundError):  # Training goes on beside this, and renames its drafts.
                name, status = str(file.relative_to(root)), file.stat()
                version = (status.st_size, status.st_mtime_ns)
                if file.is_file() and file.suffix != ".tmp" and self._pushed.get(name) != version:
                    write_atomically(self.folder.path / name, file)
                    self._pushed[name] = version

    def pull_reports(self) -> None:
        """Fetches the files that a resumed run continues."""
        for file in (self.folder.config_file, self.folder.metrics_file, self.folder.summary_file):
            if file.exists():
                write_atomically(self._local.path / file.name, file)
