"""Running out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Task
from jaxtrain.errors import UsageError


@contextmanager
def explain_oom(task: Task, config: ConfigDict, training: bool = False) -> Iterator[None]:
    """Shapes are static, so trying again would fail again. This says which settings to change instead."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        text = str(error).partition("\n")[0]
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "Out of memory" in text):
            raise
        switches = [key for key in task.memory_settings if isinstance(config[key], bool)]
        keys = [*(["batch_size"] if training else []), *(key for key in task.memory_settings if key not in switches)]
        advice = [f"Raise accumulate={config.accumulate}, which leaves the result as it is."] if training else []
        advice += [f"Set {key}=true." for key in switches if training and not config[key]]
        advice += [f"Settings to lower: {', '.join(f'{key}={config[key]}' for key in keys)}."] if keys else []
        raise UsageError(f"Out of memory ({text[:200]}). {' '.join(advice)}") from error
