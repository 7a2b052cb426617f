"""A least-recently-used cache that is bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from PIL import Image

Value = TypeVar("Value")
GIB = 2**30


def size_in_bytes(value: Any) -> int:
    """Counts arrays, images and bytes, also inside lists and tuples."""
    if isinstance(value, list | tuple):
        return sum(map(size_in_bytes, value))
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    if isinstance(value, np.ndarray):
        return value.nbytes
    return len(value) if isinstance(value, bytes) else 0


class ByteCache(Generic[Value]):
    """Wraps a function of hashable arguments, and keeps its latest results. Several threads may call it at once."""

    def __init__(self, function: Callable[..., Value], max_bytes: float, max_entries: float = np.inf):
        self._function, self._max_bytes, self._max_entries = function, max_bytes, max_entries
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.Lock()
        self.bytes_held = 0

    def __call__(self, *arguments: Hashable) -> Value:
        with self._lock:
            if arguments in self._entries:
                self._entries.move_to_end(arguments)
                return self._entries[arguments]
        value = self._function(*arguments)
        with self._lock:
            if arguments not in self._entries:
                self._entries[arguments] = value
                self.bytes_held += size_in_bytes(value)
            # The latest stays even if it is larger than the cache, since it is in use anyway.
            while len(self._entries) > self._max_entries or (
                self.bytes_held > self._max_bytes and len(self._entries) > 1
            ):
                self.bytes_held -= size_in_bytes(self._entries.popitem(last=False)[1])
        return value


def cache_budget(gigabytes: float, workers: int) -> float:
    """Returns the bytes for one cache. Each worker process has its own, so they share the total."""
    return gigabytes * GIB / max(workers, 1)
