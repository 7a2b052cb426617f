"""A least-recently-used (LRU) cache whose size is bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from PIL import Image

Value = TypeVar("Value")
GIB = 2**30
sharing_processes = 1  # Each of the loader's workers has its own caches, and sets this to their number.


def _size_in_bytes(value: Any) -> int:
    """Returns the size of the arrays, images and bytes in a value, including those in lists and tuples."""
    if isinstance(value, list | tuple):
        return sum(map(_size_in_bytes, value))
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, bytes):
        return len(value)
    return 0


class ByteCache(Generic[Value]):
    """A thread-safe LRU cache of a function's results, keyed by its positional arguments."""

    def __init__(self, function: Callable[..., Value], max_bytes: float, max_entries: float = np.inf):
        self._function = function
        self._max_bytes = max_bytes
        self._max_entries = max_entries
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
                self.bytes_held += _size_in_bytes(value)
            while self._is_over_limit():
                _, evicted = self._entries.popitem(last=False)
                self.bytes_held -= _size_in_bytes(evicted)
        return value

    def _is_over_limit(self) -> bool:
        if len(self._entries) > self._max_entries:
            return True
        # The newest entry stays even if it alone exceeds the limit, because the caller holds it in memory anyway.
        return self.bytes_held > self._max_bytes and len(self._entries) > 1


def cache_budget(gigabytes: float) -> float:
    """Returns this process's share of a cache's size, in bytes."""
    return gigabytes * GIB / sharing_processes
