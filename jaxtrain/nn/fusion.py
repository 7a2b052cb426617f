"""Control over XLA's fusion and over rematerialisation: what is kept in memory, and what is recomputed."""

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxtrain.trees import Tree


def fusion_barrier(arrays: Tree) -> Tree:
    """Returns the same values, behind a fusion barrier on a CPU, so that every later use reads them from memory.

    XLA's CPU backend otherwise repeats an elementwise chain inside each of its consumers, and keeps the chain's inputs
    alive for them. It removes a plain optimisation barrier before fusing, but not a call that it may not inline.
    """

    def opaque_identity(arrays: Tree) -> Tree:
        with set_xla_metadata(inlineable="false"):
            return jax.jit(lax.optimization_barrier)(arrays)

    return lax.platform_dependent(arrays, cpu=opaque_identity, default=lambda arrays: arrays)


def remat_elementwise(function: Callable) -> Callable:
    """Wraps a function inside a `scan` so that its backward pass saves only matrix products and recomputes the rest."""
    return jax.checkpoint(function, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
