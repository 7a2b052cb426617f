"""Comparing an operation with a plain spelling of it."""

import jax
import numpy as np


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_same_function(ours, plain, *arguments):
    """In values and in derivatives."""

    def both(function, *arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, pull_back(jax.tree.map(lambda x: normal(*x.shape), result))

    found, expected = (jax.jit(both, static_argnums=0)(function, *arguments) for function in (ours, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-4), found, expected)
