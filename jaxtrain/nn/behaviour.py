"""Changing how layers behave from outside a network, for whatever is traced inside a `with` block."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn

from jaxtrain.nn.layers import Dropout
from jaxtrain.nn.norms import BatchNorm, Statistics
from jaxtrain.patterns import matches


def evaluation_mode(patterns: Collection[str]) -> AbstractContextManager:
    """Modules under the patterns drop nothing and normalise by their running statistics."""

    def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        module = context.module
        if context.method_name == "__call__" and matches(".".join([*module.path, ""]), patterns):
            if isinstance(module, Dropout):
                return args[0]
            if isinstance(module, BatchNorm):
                return call(*args, **kwargs | {"statistics": "running"})
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)


def normalising_by(statistics: Statistics) -> AbstractContextManager:
    """Every BatchNorm that is not frozen uses these statistics, and leaves its running ones as they are."""

    def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if context.method_name == "__call__" and isinstance(context.module, BatchNorm):
            kwargs = {"statistics": statistics} | kwargs
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)
