"""Keeping a second trainer out of a run, without letting a dead one do the same."""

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
LOCK, LEASE = ".lock", ".lease"
RENEW_S = 10.0


def _taken(folder: Path) -> UsageError:
    return UsageError(f"Another trainer is running in {folder}. Stop it, or choose another --workdir.")


class Lease:
    """For storage without locks. The holder keeps rewriting a file, so one that stays the same is a dead trainer's."""

    def __init__(self, folder: Path):
        self._folder, self._file = folder, folder / LEASE
        self._name = f"{socket.gethostname()} {uuid.uuid4().hex}".encode()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        if found := self._read():
            log.info("Waiting %.0f s to see whether the last trainer in %s is alive.", 3 * RENEW_S, self._folder)
            time.sleep(3 * RENEW_S)
            if self._read() not in (found, None):
                raise _taken(self._folder)
        self._write()
        time.sleep(RENEW_S / 5)  # Of two trainers that start together, the one that wrote last keeps the lease.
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
        if not (self._read() or self._name).startswith(self._name):
            raise _taken(self._folder)

    def _read(self) -> bytes | None:
        return self._file.read_bytes() if self._file.exists() else None

    def _write(self) -> None:
        write_atomically(self._file, self._name + f" {time.time()}\n".encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_S):
            with suppress(Exception):  # The next upload reports an outage or a lost lease.
                self.require_held()
                self._write()


@contextmanager
def locked(folder: Path) -> Iterator[Lease | None]:
    """For a local folder. The system releases the lock when its process dies. Without `flock`, this takes a lease."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file, ExitStack() as stack:
        lease = None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(folder) from None
        except OSError:
            lease = stack.enter_context(Lease(folder))
        yield lease
