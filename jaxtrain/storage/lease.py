"""A lock for storage without `flock`, such as a bucket.

Each holder writes only its own claim, a file `GENERATION-ID`, so a write that an outage delays cannot displace a later
holder. The highest generation holds the lease. Its holder keeps rewriting the claim, and a contender takes the next
generation once the claim has stayed the same for a whole term. Both sides write first and then look at the other's
claim, so at least one of them notices a race.
"""

import logging
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

from jaxtrain.errors import LeaseLost, UsageError
from jaxtrain.paths import children, explain_bucket_errors, read_atomically, write_in_place

log = logging.getLogger(__name__)
LEASES = ".leases"
RENEW_S = 10.0
_TERM = 3  # In renewal periods.
_TRUSTED = 1.5  # The periods for which a renewal permits writing. The rest of the term is for a write to arrive.
_RELEASED = b"released\n"  # A claim outlives its holder, to tell an earlier one that it was superseded.


def in_use_error(folder: Path) -> UsageError:
    return UsageError(f"Another trainer is running in {folder}. Stop it, or choose another --workdir.")


def _generation(claim: str) -> int:
    return int(claim.partition("-")[0])


class Lease:
    """A context manager that holds the lease of a folder, and renews it in a thread."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._claims = folder / LEASES
        self._is_lost = False
        self._renewed_at = 0.0
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def __enter__(self) -> Self:
        with explain_bucket_errors(self._folder):
            earlier = self._wait_for_expiry()
            generation = max(map(_generation, earlier), default=0) + 1
            self._claim = self._claims / f"{generation}-{uuid.uuid4().hex}"
            self._write_claim()
            if {name: text for name, text in self._read_claims().items() if name != self._claim.name} != earlier:
                self._claim.unlink()
                raise in_use_error(self._folder)
            for name in earlier:
                (self._claims / name).unlink(missing_ok=True)
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with self._renewing, suppress(Exception):  # A claim that cannot be released expires.
            self._check_claims()
            write_in_place(self._claim, _RELEASED)

    def require_held(self) -> None:
        """Call this before each write. It raises if the lease is lost, or has lapsed and cannot be renewed."""
        self.raise_if_lost()
        # The monotonic clock stands still while a machine is suspended.
        if abs(time.time() - self._renewed_at) > _TRUSTED * RENEW_S:
            self._renew()

    def raise_if_lost(self) -> None:
        """Raises `LeaseLost` if that is already known. It makes no request."""
        if self._is_lost:
            raise LeaseLost(f"Another trainer has taken over {self._folder}. This one stops, and writes nothing more.")

    def _wait_for_expiry(self) -> dict[str, bytes]:
        """Returns the claims, once none of them is alive."""
        first = self._read_claims()
        if set(first.values()) <= {_RELEASED}:
            return first
        log.info("Waiting %.0f s to see whether the last trainer in %s is alive.", _TERM * RENEW_S, self._folder)
        time.sleep(_TERM * RENEW_S)
        latest = self._read_claims()
        if any(text not in (_RELEASED, first.get(name)) for name, text in latest.items()):
            raise in_use_error(self._folder)
        return latest

    def _claim_names(self) -> list[str]:
        return [path.name for path in children(self._claims) if path.name.partition("-")[0].isdecimal()]

    def _read_claims(self) -> dict[str, bytes]:
        claims = {}
        for name in self._claim_names():
            with suppress(FileNotFoundError):  # A new holder deletes the earlier claims.
                claims[name] = read_atomically(self._claims / name)
        return claims

    def _write_claim(self) -> float:
        """Returns the time at which the write began, from which its term counts."""
        started = time.time()
        write_in_place(self._claim, f"{socket.gethostname()} {started}\n".encode())
        return started

    def _check_claims(self) -> None:
        own = self._claim.name
        if [name for name in self._claim_names() if _generation(name) >= _generation(own)] != [own]:
            self._is_lost = True
        self.raise_if_lost()

    def _renew(self) -> None:
        with self._renewing:
            if self._released.is_set():
                return
            self._check_claims()
            started = self._write_claim()
            self._check_claims()
            self._renewed_at = started

    def _keep_renewing(self) -> None:
        while not (self._released.wait(RENEW_S) or self._is_lost):
            with suppress(Exception):  # The next upload reports an outage.
                self._renew()
