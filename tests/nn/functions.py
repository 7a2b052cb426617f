"""Comparing an optimised operation with a straightforward implementation of it."""

import jax
import numpy as np


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_same_function(optimised, plain, *arguments):
    """Asserts that the two functions have the same values and the same gradients."""

    def value_and_gradients(function, *arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, pull_back(jax.tree.map(lambda x: normal(*x.shape), result))

    compiled = jax.jit(value_and_gradients, static_argnums=0)
    actual = compiled(optimised, *arguments)
    expected = compiled(plain, *arguments)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-4), actual, expected)
