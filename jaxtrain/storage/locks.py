"""The lock that keeps a second trainer out of a folder, and that does not outlive a trainer that was killed."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxtrain.storage.lease import Lease, in_use_error

LOCK = ".lock"


@contextmanager
def lock_folder(folder: Path) -> Iterator[Lease | None]:
    """Locks a local folder until the block ends or the process dies. Without `flock`, it takes and yields a lease."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file, ExitStack() as stack:
        lease = None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use_error(folder) from None
        except OSError:
            lease = stack.enter_context(Lease(folder))
        yield lease
