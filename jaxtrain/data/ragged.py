"""Padding and bucketing of variable-length data, so that few shapes need compiling."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def pad_batch(batch: np.ndarray, size: int) -> np.ndarray:
    """Pads (N, ...) with zeros to (size, ...)."""
    other_axes = [(0, 0)] * (batch.ndim - 1)
    return np.pad(batch, [(0, size - len(batch)), *other_axes])


def round_up_to_bucket(length: int, least: int) -> int:
    """Rounds a length up to `least` times 1, 1.5, 2, 3, 4, 6, 8, ..."""
    base = least
    while 2 * base < length:
        base *= 2
    return next(size for size in (base, base + base // 2, 2 * base) if size >= length)


def batches_by(items: Iterable[Item], key: Callable[[Item], Hashable], size: int) -> Iterator[list[Item]]:
    """Yields batches of items that have the same key, in their original order. Incomplete batches come last."""
    pending = defaultdict[Hashable, list[Item]](list)
    for item in items:
        item_key = key(item)
        pending[item_key].append(item)
        if len(pending[item_key]) == size:
            yield pending.pop(item_key)
    yield from pending.values()
