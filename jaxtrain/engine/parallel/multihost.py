"""Collective operations between the hosts of a distributed job. All processes must call them, in the same order."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from jaxtrain.errors import UsageError
from jaxtrain.trees import Tree

Value = TypeVar("Value")


def is_first_process() -> bool:
    return jax.process_index() == 0


def avoid_divergent_caches() -> None:
    """Switches the compilation cache off in a job of several processes with GPUs.

    There XLA divides a program's autotuning among the processes, and each waits for the others' results. One that finds
    the program in its cache never delivers its share. Only process 0 writes the cache, so with a home on each node that
    would hang every restart, and with a shared home any job beside which another has just written the same program.
    """
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def local_share(items: Sequence[Value]) -> Sequence[Value]:
    """Returns this process's share of the items: every n-th of them, for n processes."""
    return items[jax.process_index() :: jax.process_count()]


def gather(value: Any) -> list[Any]:
    """Returns every process's JSON value, in the order of the processes."""
    text = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(text)]
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Padding to a power of two keeps the lengths few, and each length compiles a program.
    padded = text.ljust(max(1024, 1 << longest.bit_length()))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


def gather_in_order(local_pairs: Sequence[tuple[int, Any]]) -> list[Any]:
    """Gathers every process's pairs of a position and a JSON value, and returns the values sorted by position."""
    all_pairs = [pair for pairs in gather(local_pairs) for pair in pairs]
    return [value for _, value in sorted(all_pairs, key=lambda pair: pair[0])]


def on_first(work: Callable[[], Value]) -> Value | None:
    """Runs `work` in the first process, while the others wait and get None. A `UsageError` is raised in all of them."""
    try:
        result = work() if is_first_process() else None
    except UsageError as error:
        gather(str(error))
        raise
    if message := gather(None)[0]:
        raise UsageError(message)
    return result


def from_first(work: Callable[[], Value]) -> Value:
    """Runs `work` in the first process, and returns its result, which must be a JSON value, in all of them."""
    return gather(on_first(work))[0]


def arrays_of_first(tree: Tree | None, shapes: Tree) -> Tree:
    """Broadcasts the first process's arrays to every host. The other processes pass None for `tree`."""
    if tree is None:
        placeholders = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        return multihost_utils.broadcast_one_to_all(placeholders)
    if jax.process_count() == 1:
        return tree
    return multihost_utils.broadcast_one_to_all(jax.device_get(tree))
