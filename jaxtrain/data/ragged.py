"""Lists of unequal lengths as arrays of one shape."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple) or np.ndim(item) > 0


def _shape(nested: Any) -> tuple[int, ...]:
    return (len(nested), *map(max, zip_longest(*map(_shape, nested), fillvalue=0))) if _is_list(nested) else ()


def padded(nested: Sequence, value: Any = 0, at_start: bool = False) -> np.ndarray:
    """As large as the longest list on every axis."""
    shape = _shape(nested)

    def placed(item: Any, index: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
        if not _is_list(item):
            yield index, item
            return
        for position, inner in enumerate(item, at_start * (shape[len(index)] - len(item))):
            yield from placed(inner, (*index, position))

    items = dict(placed(nested, ()))
    array = np.full(shape, value, np.array([value, *items.values()]).dtype)
    for index, item in items.items():
        array[index] = item
    return array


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


def position_ids(mask: np.ndarray) -> np.ndarray:
    """(..., T): each token's position among those that are not masked out, and 0 for those that are."""
    return np.where(mask, np.cumsum(mask, -1) - 1, 0)
