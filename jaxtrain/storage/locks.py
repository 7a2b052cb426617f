"""Locks that keep a second trainer out of a run folder, and that do not outlive a trainer that was killed."""

import fcntl
import logging
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from jaxtrain.errors import UsageError
from jaxtrain.paths import write_atomically

log = logging.getLogger(__name__)
LOCK = ".lock"
LEASE = ".lease"
RENEW_S = 10.0


def _in_use_error(folder: Path) -> UsageError:
    return UsageError(f"Another trainer is running in {folder}. Stop it, or choose another --workdir.")


class Lease:
    """A lock for storage without `flock`, such as a bucket.

    The holder keeps rewriting a file. If the file stays the same for a while, its holder is dead and the lease is free.
    """

    def __init__(self, folder: Path):
        self._folder = folder
        self._file = folder / LEASE
        self._holder_id = f"{socket.gethostname()} {uuid.uuid4().hex}".encode()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        if earlier_content := self._read():
            log.info("Waiting %.0f s to see whether the last trainer in %s is alive.", 3 * RENEW_S, self._folder)
            time.sleep(3 * RENEW_S)
            if self._read() not in (earlier_content, None):
                raise _in_use_error(self._folder)
        self._write()
        time.sleep(RENEW_S / 5)  # If two trainers start together, the one that wrote last keeps the lease.
        self.require_held()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._thread.join()
        with suppress(Exception):
            self.require_held()
            self._file.unlink()

    def require_held(self) -> None:
        """Raises if another trainer has taken the lease over."""
        content = self._read()
        if content and not content.startswith(self._holder_id):
            raise _in_use_error(self._folder)

    def _read(self) -> bytes | None:
        return self._file.read_bytes() if self._file.exists() else None

    def _write(self) -> None:
        write_atomically(self._file, self._holder_id + f" {time.time()}\n".encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_S):
            with suppress(Exception):  # The next upload reports an outage or a lost lease.
                self.require_held()
                self._write()


@contextmanager
def lock_folder(folder: Path) -> Iterator[Lease | None]:
    """Locks a local folder until the block ends or the process dies. Without `flock`, it takes and yields a lease."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file, ExitStack() as stack:
        lease = None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use_error(folder) from None
        except OSError:
            lease = stack.enter_context(Lease(folder))
        yield lease
