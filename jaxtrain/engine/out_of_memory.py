"""Turning an out-of-memory error into advice on which settings to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Task
from jaxtrain.errors import UsageError


@contextmanager
def explain_oom(task: Task, config: ConfigDict, training: bool = False) -> Iterator[None]:
    """Re-raises an out-of-memory error as a `UsageError`. It does not retry, because all shapes are static."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in first_line or "Out of memory" in first_line):
            raise
        raise UsageError(f"Out of memory ({first_line[:200]}). {_advice(task, config, training)}") from error


def _advice(task: Task, config: ConfigDict, training: bool) -> str:
    switches = [key for key in task.memory_settings if isinstance(config[key], bool)]
    sizes = [key for key in task.memory_settings if key not in switches]
    sentences = []
    if training:
        sizes.insert(0, "batch_size")
        if config.batch_size > jax.device_count() * config.accumulate:
            sentences.append(f"Raise accumulate={config.accumulate}, which splits the same batch into smaller parts.")
        sentences += [f"Set {key}=true." for key in switches if not config[key]]
    if sizes:
        sentences.append(f"Settings to lower: {', '.join(f'{key}={config[key]}' for key in sizes)}.")
    return " ".join(sentences)
