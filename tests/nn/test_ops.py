import itertools

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxtrain.nn import channels
from jaxtrain.nn.attention import local_attention
from jaxtrain.nn.layers import Dropout
from jaxtrain.nn.norms import GroupNorm
from jaxtrain.nn.resize import bilinear, nearest
from jaxtrain.nn.top_k import top_k_mean


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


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
    np.testing.assert_equal(nearest(x, size)[0], cv2.resize(x[0], size[::-1], interpolation=cv2.INTER_NEAREST))
    expected = np.interp(np.linspace(0, 6, size[0]), np.arange(7), x[0, :, 0, 0])
    np.testing.assert_allclose(bilinear(x, size, aligned=True)[0, :, 0, 0], expected, atol=1e-5)


def test_local_attention_against_loops():
    query, key, value = normal(3, 1, 4, 5, 6)
    offset_scores, offset_values = normal(1, 4, 5, 2, 3, 3), normal(2, 3, 3, 3)
    found = np.asarray(jax.jit(local_attention)(query, key, value, offset_scores, offset_values))
    for y, x, head in itertools.product(range(4), range(5), range(2)):
        part = slice(3 * head, 3 * head + 3)
        near = [(i, j) for i in range(3) for j in range(3) if 0 <= y + i - 1 < 4 and 0 <= x + j - 1 < 5]
        keys, values = (np.array([maps[0, y + i - 1, x + j - 1, part] for i, j in near]) for maps in (key, value))
        weights = np.exp(keys @ query[0, y, x, part] / 3**0.5 + [offset_scores[0, y, x, head, i, j] for i, j in near])
        expected = weights / weights.sum() @ (values + np.array([offset_values[head, :, i, j] for i, j in near]))
        np.testing.assert_allclose(found[0, y, x, part], expected, atol=1e-5)


def test_channel_reductions_are_jaxs():
    x = normal(2, 5, 3, 4).round()
    np.testing.assert_array_equal(channels.argmax(x), x.argmax(1))
    found, expected = (
        jax.jit(jax.value_and_grad(lambda x, f=f: jnp.sum(f(x) * normal(2, 5, 3, 4))))(x)
        for f in (channels.log_softmax, lambda x: jax.nn.log_softmax(x, axis=1))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_group_norm_takes_float32_statistics_of_half_inputs():
    x, variables = (
        (normal(2, 5, 5, 8) * 300 + 1000).astype(np.float16),
        {"params": {"scale": np.ones(8), "bias": np.zeros(8)}},
    )
    found = GroupNorm(2).apply(jax.device_put(variables), x)
    assert found.dtype == jnp.float16
    expected = nn.GroupNorm(2, epsilon=1e-5, use_fast_variance=False).apply(variables, x.astype(np.float32))
    np.testing.assert_allclose(found, expected, atol=3e-3)


def test_dropout_follows_each_examples_key():
    keys, x = jax.random.split(jax.random.key(0), 64), jnp.ones((64, 2, 2, 32))
    drop = jax.jit(lambda x, keys: Dropout(0.25, (1, 2)).apply({}, x, keys))
    dropped = np.asarray(drop(x, keys))
    np.testing.assert_array_equal(drop(x[32:], keys[32:]), dropped[32:])
    assert (dropped == dropped[:, :1, :1]).all()
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert dropped.mean() == pytest.approx(1, abs=0.04)
