import flax.linen as nn
import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.nn.extremes import select_max_along, select_maximum, select_minimum
from jaxtrain.nn.resize import max_pool_2x2


@given(st.integers(2, 5), st.integers(2, 5), st.integers(0, 99))
def test_pooling_passes_each_gradient_to_the_first_largest_input(height, width, seed):
    x = np.random.default_rng(seed).integers(3, size=(1, height, width, 2)).astype(np.float32)

    def outcome(pool):
        y, back = jax.vjp(pool, x)
        return y, back(y + 1)

    np.testing.assert_equal(*jax.device_get([outcome(max_pool_2x2), outcome(lambda x: nn.max_pool(x, (2, 2), (2, 2)))]))
    y, [gradient] = outcome(lambda x: select_max_along(x, 2))
    first_largest = np.arange(width)[:, None] == x.argmax(2, keepdims=True)
    np.testing.assert_array_equal(y, x.max(2))
    np.testing.assert_array_equal(gradient, first_largest * (x.max(2, keepdims=True) + 1))


def test_a_tie_passes_the_whole_gradient_to_the_first_argument():
    """JAX's own functions would give each argument half."""
    assert [jax.grad(choose, (0, 1))(2.0, 2.0) for choose in (select_maximum, select_minimum)] == [(1, 0), (1, 0)]
