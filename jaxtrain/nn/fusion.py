"""Telling XLA what to keep in memory and what to compute again."""

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxtrain.trees import Tree


def computed_once(arrays: Tree) -> Tree:
    """The same values, which every later use reads from memory.

    XLA's CPU backend otherwise repeats an elementwise chain inside each of its consumers, and keeps the chain's inputs
    alive for them. It drops a plain barrier before it fuses, but not a call that it may not inline.
    """

    def behind_a_call(x: Tree) -> Tree:
        with set_xla_metadata(inlineable="false"):
            return jax.jit(lax.optimization_barrier)(x)

    return lax.platform_dependent(arrays, cpu=behind_a_call, default=lambda x: x)


def keeping_only_products(function: Callable) -> Callable:
    """For use in a `scan`: the backward pass redoes the elementwise work, which is cheaper than storing its results."""
    return jax.checkpoint(function, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
