"""Context managers that switch the mode of Dropout and BatchNorm in any network that is traced inside them."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn

from jaxtrain.nn.layers import Dropout
from jaxtrain.nn.norms import BatchNorm, Statistics
from jaxtrain.patterns import matches


def evaluation_mode(patterns: Collection[str]) -> AbstractContextManager:
    """Returns a context in which the modules whose paths match have no dropout and use their running statistics."""

    def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        module = context.module
        # The trailing dot lets a pattern for parameters, such as "encoder.bn1.*", match the module that owns them.
        if context.method_name == "__call__" and matches(".".join([*module.path, ""]), patterns):
            if isinstance(module, Dropout):
                return args[0]
            if isinstance(module, BatchNorm):
                return call(*args, **kwargs | {"statistics": "running"})
            if isinstance(module, nn.Dropout):
                return args[0] if args else kwargs["inputs"]
            if isinstance(module, nn.BatchNorm):
                return _with_running_average(module, lambda: call(args[0] if args else kwargs["x"]))
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)


def _with_running_average(module: nn.BatchNorm, call: Callable[[], Any]) -> Any:
    """Flax refuses an argument for the mode if the module's field has one too, so the field itself is switched."""
    own = module.use_running_average
    object.__setattr__(module, "use_running_average", True)
    try:
        return call()
    finally:
        object.__setattr__(module, "use_running_average", own)


def use_batch_norm_statistics(statistics: Statistics) -> AbstractContextManager:
    """Returns a context in which each unfrozen BatchNorm uses these statistics and does not update its running ones."""

    def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if context.method_name == "__call__" and isinstance(context.module, BatchNorm):
            kwargs = {"statistics": statistics} | kwargs
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)
