"""Dividing an evaluation among all devices of all processes. All processes must call these, in the same order."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from threading import Event
from typing import Any, TypeVar

import jax

from jaxtrain.engine.parallel import multihost
from jaxtrain.trees import Variables

Item = TypeVar("Item")
# Takes the variables on one device and that device's indices. It yields each index with its result, a JSON value.
ShareFunction = Callable[[Variables, Sequence[int]], Iterable[tuple[int, Any]]]


def evaluation_devices() -> list[jax.Device]:
    """Returns this process's accelerators. Several CPU devices would only compete for the same cores."""
    devices = jax.local_devices()
    return devices[:1] if devices[0].platform == "cpu" else devices


def spread_shares(work: ShareFunction, variables: Variables, count: int) -> list[Any]:
    """Returns the results for the indices below `count`, in order. Each device works through a share, in a thread."""
    local_indices = multihost.local_share(range(count))
    devices = evaluation_devices()[: len(local_indices)]
    if len(devices) <= 1:
        return multihost.gather_in_order(list(work(jax.device_put(variables), local_indices)))
    stopping = Event()

    def work_on(device: jax.Device, indices: Sequence[int]) -> list[tuple[int, Any]]:
        try:
            with jax.default_device(device):
                return list(
                    takewhile(lambda _: not stopping.is_set(), work(jax.device_put(variables, device), indices))
                )
        except BaseException:
            stopping.set()
            raise

    with ThreadPoolExecutor(len(devices)) as executor:
        shares = [local_indices[first :: len(devices)] for first in range(len(devices))]
        try:
            pairs = [pair for share in executor.map(work_on, devices, shares) for pair in share]
        finally:
            stopping.set()
    return multihost.gather_in_order(pairs)


def spread(work: Callable[[Variables, Item], Any], variables: Variables, items: Sequence[Item]) -> list[Any]:
    """Returns `work(variables, item)`, a JSON value, for each item. Several threads may be in `work` at once."""

    def work_through(variables: Variables, indices: Sequence[int]) -> Iterable[tuple[int, Any]]:
        return ((index, work(variables, items[index])) for index in indices)

    return spread_shares(work_through, variables, len(items))
