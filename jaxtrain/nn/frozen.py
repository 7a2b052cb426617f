"""Frozen modules run in evaluation mode."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn

from jaxtrain.nn.layers import Dropout
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.trees import matches


def evaluation_mode(patterns: Collection[str]) -> AbstractContextManager:
    """While tracing in here, modules under the patterns drop nothing and normalise by their running statistics."""

    def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        module = context.module
        if context.method_name == "__call__" and matches(".".join([*module.path, ""]), patterns):
            if isinstance(module, Dropout):
                return args[0]
            if isinstance(module, BatchNorm):
                return call(*args, running=True)
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)
