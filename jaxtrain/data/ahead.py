"""Overlapping the stages of a stream."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The same items and errors, but a thread makes the next one while the caller works on the last."""
    remaining = iter(items)
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(list, islice(remaining, 1))
        while made := upcoming.result():
            upcoming = thread.submit(list, islice(remaining, 1))
            yield made[0]


def alongside(
    stage: Callable[[Iterable[Item]], Iterable[Result]], items: Iterable[Item]
) -> Iterator[tuple[Result, Item]]:
    """Each result of a stage that may read ahead, with its item. `itertools.tee` would hold dozens of frames."""
    waiting = deque[Item]()

    def noted(item: Item) -> Item:
        waiting.append(item)
        return item

    return ((result, waiting.popleft()) for result in stage(map(noted, items)))
