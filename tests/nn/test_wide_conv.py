from functools import partial

import jax
import numpy as np
import pytest
from jax import lax

from jaxtrain.nn.wide_conv import wide_conv


@pytest.mark.parametrize(("strides", "padding"), [((1, 1), 0), ((2, 2), 8)])
def test_values_and_gradients_equal_the_plain_convolutions(strides, padding):
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(shape, np.float32) for shape in ((2, 6, 23, 32), (3, 17, 32, 4)))
    options = dict(dimension_numbers=("NHWC", "HWIO", "NHWC"), precision="highest")

    def results(conv, x, kernel):
        y, pull = jax.vjp(lambda *inputs: conv(*inputs, strides, [(0, 0), (padding, padding)], **options), x, kernel)
        return y, *pull(y)

    by_fft, plain = (jax.jit(partial(results, conv)) for conv in (wide_conv, lax.conv_general_dilated))
    for actual, expected in zip(by_fft(x, kernel), plain(x, kernel), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())
    lowered = (by_fft.trace(x, kernel).lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda", "tpu"))
    assert ["stablehlo.fft" in text for text in lowered] == [True, False, False]
