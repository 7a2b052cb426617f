"""Prefetching, so that the stages of a stream run at the same time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(items: Iterable[Item]) -> Iterator[Item]:
    """Yields the items in order, while a background thread produces the next one. Errors keep their place too."""
    remaining = iter(items)
    with ThreadPoolExecutor(1) as executor:
        next_item = executor.submit(list, islice(remaining, 1))
        while fetched := next_item.result():
            next_item = executor.submit(list, islice(remaining, 1))
            yield fetched[0]


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Yields `map(function, items)`, which threads compute while the next few items are taken."""
    pending = deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def zip_with_inputs(
    stage: Callable[[Iterable[Item]], Iterable[Result]], items: Iterable[Item]
) -> Iterator[tuple[Result, Item]]:
    """Pairs each result of `stage(items)` with the item that it came from. The stage may consume items early.

    `itertools.tee` would do the same, but it frees items in blocks and would keep dozens of frames in memory.
    """
    pending = deque[Item]()

    def record(item: Item) -> Item:
        pending.append(item)
        return item

    return ((result, pending.popleft()) for result in stage(map(record, items)))
