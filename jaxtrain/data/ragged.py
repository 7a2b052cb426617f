"""Lists of unequal lengths as arrays of one shape."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np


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


def position_ids(mask: np.ndarray) -> np.ndarray:
    """(..., T): each token's position among those that are not masked out, and 0 for those that are."""
    return np.where(mask, np.cumsum(mask, -1) - 1, 0)
