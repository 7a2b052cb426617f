"""Numbers that enter the compiled step as inputs, so that all runs of a sweep over them share one program.

The learning rate, the weight decay, the seed and the run's length sit in closures all over the step. Code that uses one
passes it through `swept`, which notes its value during tracing and returns its place in an argument of the program.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np

_SLOTS = 4096  # A number takes one slot for each use. Any beyond these are compiled in.


class _Recording(NamedTuple):
    values: list[np.generic]
    slots: jax.Array  # int32 (_SLOTS,), with the bits of each value.


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def swept(value: Any, dtype: type[np.generic] = np.float32) -> Any:
    """Returns a traced scalar with this value inside `with_swept_inputs`, and otherwise the value itself.

    Do not call it inside a function that JAX caches, such as one under a module-level `jax.jit`.
    """
    recording = _recording.get()
    if recording is None or len(recording.values) == _SLOTS:
        return value
    recording.values.append(dtype(value))
    return jax.lax.bitcast_convert_type(recording.slots[len(recording.values) - 1], dtype)


def with_swept_inputs(function: Callable, compile_function: Callable[[Callable], Any], place: Callable) -> Callable:
    """Compiles `function(state, batch)` with the `swept` numbers as a third argument, and supplies that on each call.

    `place` puts an array on all devices. The numbers must not depend on the shapes of the arguments.
    """
    values: list[np.generic] = []
    slots = None

    def train_step(state: Any, batch: Any, traced_slots: jax.Array) -> Any:
        values.clear()
        token = _recording.set(_Recording(values, traced_slots))
        try:
            return function(state, batch)
        finally:
            _recording.reset(token)

    compiled = compile_function(train_step)

    def call(state: Any, batch: Any) -> Any:
        nonlocal slots
        if slots is None:
            bits = np.zeros(_SLOTS, np.int32)
            compiled.trace(state, batch, place(bits.copy()))  # The call below finds this trace in JAX's cache.
            bits[: len(values)] = [value.view(np.int32) for value in values]
            slots = place(bits)
        return compiled(state, batch, slots)

    return call
