"""Lists of unequal lengths as arrays of one shape."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def filled(batch: np.ndarray, size: int) -> np.ndarray:
    """(N, ...) -> (size, ...) with zeros, so that a short batch compiles nothing anew."""
    return np.pad(batch, [(0, size - len(batch)), *[(0, 0)] * (batch.ndim - 1)])


def bucket(length: int, least: int) -> int:
    """The first of `least` times 1, 1.5, 2, 3, 4, 6, ... that holds the length. Few shapes then need compiling."""
    while 2 * least < length:
        least *= 2
    return next(size for size in (least, least + least // 2, 2 * least) if size >= length)


def batches_by(items: Iterable[Item], key: Callable[[Item], Hashable], size: int) -> Iterator[list[Item]]:
    """Of items with one key, which keep their order. The short batches come last."""
    waiting = defaultdict[Hashable, list[Item]](list)
    for item in items:
        waiting[own := key(item)].append(item)
        if len(waiting[own]) == size:
            yield waiting.pop(own)
    yield from waiting.values()
