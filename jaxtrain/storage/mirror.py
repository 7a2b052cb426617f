"""A copy of a run folder in a bucket or on another drive."""

from contextlib import suppress
from pathlib import Path

from jaxtrain.paths import children, files_below, write_atomically
from jaxtrain.storage.lease import LEASES, Lease
from jaxtrain.storage.locks import LOCK
from jaxtrain.storage.run_folder import RunFolder


class Mirror:
    """Copies a run's config and reports to its mirror and back. `CheckpointManager` copies the checkpoints."""

    def __init__(self, local: RunFolder, folder: RunFolder):
        self._local = local
        self.folder = folder
        self.lease: Lease | None = None
        self._pushed_versions: dict[str, tuple[int, int]] = {}  # Each file's size and modification time.

    def push_config(self) -> None:
        """Copies `config.json`, which says whose mirror this is."""
        self._push(self._local.config_file)

    def _push(self, file: Path) -> None:
        if self.lease:
            self.lease.require_held()
        write_atomically(self.folder.path / file.relative_to(self._local.path), file)

    def push_reports(self) -> None:
        """Copies the files that changed since the last call."""
        if not self.folder.config_file.exists():
            self.push_config()
        for file in self._report_files():
            with suppress(FileNotFoundError):  # Training goes on meanwhile, and renames its temporary files.
                name = str(file.relative_to(self._local.path))
                status = file.stat()
                version = (status.st_size, status.st_mtime_ns)
                if file.is_file() and file.suffix != ".tmp" and self._pushed_versions.get(name) != version:
                    self._push(file)
                    self._pushed_versions[name] = version

    def _report_files(self) -> list[Path]:
        """Lists the run folder's files, without its checkpoints and its locks."""
        files = []
        for path in children(self._local.path):
            if path == self._local.checkpoints or path.name in (LOCK, LEASES):
                continue
            if path.is_dir():
                files += [path / name for name in files_below(path)]
            else:
                files.append(path)
        return files

    def pull_reports(self) -> None:
        """Fetches the files that a resumed run continues."""
        for file in (self.folder.config_file, self.folder.metrics_file, self.folder.summary_file):
            if file.exists():
                write_atomically(self._local.path / file.name, file)
        if self.folder.cases_file(0).exists():
            write_atomically(self._local.cases_file(0), self.folder.cases_file(0))
