"""What the processes of a job tell each other. All of them must make these calls, in the same order."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxtrain.errors import UsageError
from jaxtrain.trees import Tree

Value = TypeVar("Value")


def is_first() -> bool:
    return jax.process_index() == 0


def share(items: Sequence[Value]) -> Sequence[Value]:
    """This process's part of some work."""
    return items[jax.process_index() :: jax.process_count()]


def gather(value: Any) -> list[Any]:
    """Every process's JSON value, in their order."""
    text = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(text)]
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(max(1024, 1 << longest.bit_length()))  # Few lengths, because each one compiles.
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


def gather_in_order(own: Sequence[tuple[int, Any]]) -> list[Any]:
    """From each process's pairs of a position and a JSON value, all the values by their positions."""
    return [value for _, value in sorted((pair for part in gather(own) for pair in part), key=lambda pair: pair[0])]


def on_first(work: Callable[[], Value]) -> Value | None:
    """Runs in the first process while the others wait, and gives them None. Its `UsageError` is raised in all."""
    try:
        result = work() if is_first() else None
    except UsageError as error:
        gather(str(error))
        raise
    if message := gather(None)[0]:
        raise UsageError(message)
    return result


def from_first(work: Callable[[], Value]) -> Value:
    """Like `on_first`, but gives every process the result, which must be a JSON value."""
    return gather(on_first(work))[0]


def arrays_of_first(tree: Tree | None, shapes: Tree) -> Tree:
    """The first process's arrays, on every host. The others pass None."""
    if tree is not None and jax.process_count() == 1:
        return tree
    own = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes) if tree is None else jax.device_get(tree)
    return multihost_utils.broadcast_one_to_all(own)
