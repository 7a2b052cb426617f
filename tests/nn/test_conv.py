from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jaxtrain.nn.conv import conv2d
from jaxtrain.nn.layers import Conv, DoublingConv
from jaxtrain.nn.resize import max_pool_3x3


def xla_conv(x, kernel, stride=1, dilation=1, padding=None, depthwise=False):
    pads = [(dilation * (len(kernel) - 1) // 2 if padding is None else padding,) * 2] * 2
    layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[3] if depthwise else 1
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, pads, None, (dilation,) * 2, layout, groups)


@settings(max_examples=20)
@given(
    sides=st.tuples(st.integers(9, 12), st.integers(9, 12)),
    size=st.sampled_from([3, 5, 4, 1]),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    padding=st.sampled_from([None, 0]),
)
@pytest.mark.parametrize(("channels", "depthwise"), [(3, False), (64, False), (4, True)])
def test_values_and_gradients_are_xlas(channels, depthwise, sides, size, stride, dilation, padding):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, *sides, channels), np.float32)
    kernel = rng.standard_normal((size, size, 1 if depthwise else channels, 4), np.float32) / size / channels**0.5

    def outcome(conv):
        y, back = jax.vjp(
            partial(conv, stride=stride, dilation=dilation, padding=padding, depthwise=depthwise), x, kernel
        )
        return y, *back(jnp.cos(y))

    for actual, expected in zip(*jax.jit(lambda: (outcome(conv2d), outcome(xla_conv)))(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4)


@settings(max_examples=5)
@given(
    height=st.integers(16, 20),
    width=st.sampled_from([17, 90, 93]),
    size=st.sampled_from([3, 5]),
    padding=st.integers(0, 2),
)
def test_winograds_form_gives_xlas_values_and_gradients(height, width, size, padding):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, height, width, 64), np.float32)
    kernel = rng.standard_normal((size, size, 64, 72), np.float32) / (8 * size)

    def outcome(conv):
        y, back = jax.vjp(partial(conv, padding=padding), x, kernel)
        return y, *back(jnp.cos(y))

    assert "gather" in str(jax.make_jaxpr(partial(conv2d, padding=padding))(x, kernel))
    for actual, expected in zip(*jax.jit(lambda: (outcome(conv2d), outcome(xla_conv)))(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


@settings(max_examples=6)
@given(st.integers(1, 8), st.integers(1, 8))
def test_the_strided_max_pool_is_xlas(height, width):
    x = np.random.default_rng(0).standard_normal((2, height, width, 3), np.float32)
    pools = max_pool_3x3, partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    actual, expected = (jax.jit(jax.value_and_grad(lambda x, pool=pool: jnp.sin(pool(x)).sum()))(x) for pool in pools)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


@pytest.mark.parametrize("depthwise", [False, True])
def test_a_gradient_penalty_differentiates(depthwise):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 6, 6, 2), np.float32)
    kernel = rng.standard_normal((3, 3, 1 if depthwise else 2, 2), np.float32)

    def penalty(conv, kernel):
        return jnp.sum(jax.grad(lambda x: jnp.tanh(conv(x, kernel, stride=2, depthwise=depthwise)).sum())(x) ** 2)

    actual, expected = (jax.jit(jax.grad(partial(penalty, conv)))(kernel) for conv in (conv2d, xla_conv))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("depthwise", [False, True])
def test_a_second_derivative_inside_a_scan(depthwise):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 1, 6, 6, 2), np.float32)
    kernel = rng.standard_normal((3, 3, 1 if depthwise else 2, 2), np.float32)

    def curvature(conv, kernel):
        def loss(kernel):
            def step(state, frame):
                return jnp.tanh(conv(frame + state, kernel / 4, depthwise=depthwise)), None

            final_state, _ = jax.lax.scan(step, x[0], x)
            return final_state.sum()

        return jax.vjp(jax.grad(loss), kernel)[1](kernel)

    np.testing.assert_allclose(*(jax.jit(partial(curvature, conv))(kernel) for conv in (conv2d, xla_conv)), atol=1e-4)


def test_a_doubling_conv_is_upsampling_and_a_conv():
    x = np.random.default_rng(0).standard_normal((2, 3, 5, 4), np.float32)
    actual, variables = jax.jit(DoublingConv(6).init_with_output)(jax.random.key(0), x)
    np.testing.assert_allclose(actual, Conv(6, 3).apply(variables, x.repeat(2, 1).repeat(2, 2)), atol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_plain_convolutions(platform):
    gradient = jax.value_and_grad(lambda x, kernel: conv2d(x, kernel, depthwise=True).sum(), (0, 1))
    traced = jax.jit(gradient).trace(jnp.ones((1, 8, 8, 4)), jnp.ones((3, 3, 1, 4)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.convolution") == 3
    assert "while" not in text
