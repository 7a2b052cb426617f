"""Overlapping the stages of a stream."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The same items and errors, but a thread makes the next one while the caller works on the last."""
    remaining = iter(items)
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(list, islice(remaining, 1))
        while made := upcoming.result():
            upcoming = thread.submit(list, islice(remaining, 1))
            yield made[0]
