import flax.linen as nn
import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.nn.extremes import largest
from jaxtrain.nn.resize import max_halved


@given(st.integers(2, 5), st.integers(2, 5), st.integers(0, 99))
def test_pooling_passes_each_gradient_to_the_first_largest_input(height, width, seed):
    x = np.random.default_rng(seed).integers(3, size=(1, height, width, 2)).astype(np.float32)

    def outcome(pool):
        y, back = jax.vjp(pool, x)
        return y, back(y + 1)

    np.testing.assert_equal(*jax.device_get([outcome(max_halved), outcome(lambda x: nn.max_pool(x, (2, 2), (2, 2)))]))
    y, [gradient] = outcome(lambda x: largest(x, 2))
    np.testing.assert_equal((np.asarray(y), np.asarray(gradient).argmax(2)), (x.max(2), x.argmax(2)))
