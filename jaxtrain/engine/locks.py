"""Keeping a second trainer out of a run, without letting a dead one do the same."""

import fcntl
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxtrain.errors import UsageError
from jaxtrain.paths import write_atomically

log = logging.getLogger(__name__)
LOCK, LEASE = ".lock", ".lease"
RENEW_S = 10.0


def _taken(folder: Path) -> UsageError:
    return UsageError(f"Another trainer is running in {folder}. Stop it, or choose another --workdir.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """For a local folder. The system releases the lock when its process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(folder) from None
        except OSError as error:
            log.warning("%s cannot be locked (%s), so nothing keeps a second trainer out.", folder, error)
        yield


@contextmanager
def leased(folder: Path) -> Iterator[None]:
    """For storage without locks. The holder keeps rewriting a file, so one that stays the same is a dead trainer's."""
    file, done = folder / LEASE, threading.Event()

    def holder() -> bytes | None:
        return file.read_bytes() if file.exists() else None

    def renew() -> None:
        write_atomically(file, f"{socket.gethostname()} {os.getpid()} {time.time()}\n".encode())

    def keep_renewing() -> None:
        while not done.wait(RENEW_S):
            with suppress(Exception):  # An outage is reported by the next upload.
                renew()

    if found := holder():
        log.info("Waiting %.0f s to see whether the last trainer in %s is alive.", 3 * RENEW_S, folder)
        time.sleep(3 * RENEW_S)
        if holder() not in (found, None):
            raise _taken(folder)
    renew()
    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(Exception):
            file.unlink()
