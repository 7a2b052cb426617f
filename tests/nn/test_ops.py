from functools import partial

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxtrain.nn import activations, channels
from jaxtrain.nn.layers import Dropout
from jaxtrain.nn.norms import GroupNorm
from jaxtrain.nn.resize import bilinear, nearest_indices
from jaxtrain.nn.top_k import top_k_mean
from tests.nn.functions import assert_same_function, normal


@given(
    arrays(np.float32, (2, 12), elements=st.sampled_from([0.0, -0.0, 2.0**-70, 0.5, 1.0, 3.0, 1e10])),
    st.integers(1, 12),
)
def test_top_k_mean_with_ties(values, k):
    np.testing.assert_allclose(jax.jit(top_k_mean)(values, k), np.sort(values)[:, -k:].mean(1), rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.jacrev(top_k_mean))(values, k).sum((1, 2)), 1, rtol=1e-5)


@pytest.mark.parametrize("size", [(13, 20), (3, 4), (7, 1)])
def test_resizing_against_opencv_and_interp(size):
    x = normal(1, 7, 9, 2)
    np.testing.assert_allclose(bilinear(x, size, aligned=False)[0], cv2.resize(x[0], size[::-1]), atol=1e-5)
    rows, columns = map(nearest_indices, x.shape[1:3], size)
    np.testing.assert_equal(x[0][rows][:, columns], cv2.resize(x[0], size[::-1], interpolation=cv2.INTER_NEAREST))
    expected = np.interp(np.linspace(0, 6, size[0]), np.arange(7), x[0, :, 0, 0])
    np.testing.assert_allclose(bilinear(x, size, aligned=True)[0, :, 0, 0], expected, atol=1e-5)


def test_channel_reductions_are_jaxs():
    x, labels = normal(2, 5, 3, 4).round(), np.resize(np.uint8([0, 4, 255, 2, 2]), (2, 3, 4))
    truth = jax.nn.one_hot(labels, 5, axis=1)
    np.testing.assert_array_equal(channels.argmax(x), x.argmax(1))
    np.testing.assert_allclose(channels.class_sums(x[:, 0], labels, 5), (x[:, :1] * truth).sum((2, 3)))

    def plain(x, labels):
        return (jax.nn.log_softmax(x, 1) * truth).sum(1), (jax.nn.softmax(x, 1) * (labels < 5)[:, None]).sum((2, 3))

    assert_same_function(*(lambda x, f=f: f(x, labels) for f in (channels.softmax_summary, plain)), x)


@pytest.mark.parametrize("name", ["relu", "relu6", "silu", "gelu"])
def test_activations_are_jaxs(name):
    plain = partial(jax.nn.gelu, approximate=False) if name == "gelu" else getattr(jax.nn, name)
    assert_same_function(getattr(activations, name), plain, 5 * normal(50))


def test_group_norm_takes_float32_statistics_of_half_inputs():
    x = (normal(2, 5, 5, 8) * 300 + 1000).astype(np.float16)
    variables = {"params": {"scale": np.ones(8), "bias": np.zeros(8)}}
    actual = GroupNorm(2).apply(jax.device_put(variables), x)
    assert actual.dtype == jnp.float16
    expected = nn.GroupNorm(2, epsilon=1e-5, use_fast_variance=False).apply(variables, x.astype(np.float32))
    np.testing.assert_allclose(actual, expected, atol=3e-3)


def test_dropout_follows_each_examples_key():
    keys, x = jax.random.split(jax.random.key(0), 64), jnp.ones((64, 2, 2, 32))
    drop = jax.jit(lambda x, keys: Dropout(0.25, (1, 2)).apply({}, x, keys))
    dropped = np.asarray(drop(x, keys))
    np.testing.assert_array_equal(drop(x[32:], keys[32:]), dropped[32:])
    assert (dropped == dropped[:, :1, :1]).all()
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert dropped.mean() == pytest.approx(1, abs=0.04)
