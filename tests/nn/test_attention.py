from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.nn import attention, fused_attention, local_attention
from jaxtrain.nn.fused_attention import cuda_compute_capability
from tests.nn.functions import assert_same_function, normal


def by_shifting(query, key, value, offset_scores, offset_values):
    _, height, width, heads, window, _ = offset_scores.shape
    rows, columns = (np.arange(side)[:, None] + np.arange(window) - window // 2 for side in (height, width))
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    query, key, value = (x.reshape(*x.shape[:3], heads, -1) for x in (query, key, value))
    scores = jnp.einsum("byxhd,byxijhd->byxhij", query / query.shape[-1] ** 0.5, key[:, rows % height, columns % width])
    inside = (rows % height == rows) & (columns % width == columns)
    weights = jax.nn.softmax(scores + offset_scores, (4, 5), where=inside[None, :, :, None])
    values = value[:, rows % height, columns % width] + offset_values.transpose(2, 3, 0, 1)
    return jax.lax.collapse(jnp.einsum("byxhij,byxijhd->byxhd", weights, values), 3)


@pytest.mark.parametrize(("height", "width", "platform"), [(4, 5, "default"), (25, 37, "default"), (25, 37, "tpu")])
def test_local_attention_in_one_tile_and_in_many(monkeypatch, height, width, platform):
    monkeypatch.setattr(local_attention.lax, "platform_dependent", lambda **branches: branches[platform]())
    arguments = *normal(3, 2, height, width, 6), normal(2, height, width, 2, 5, 5), normal(2, 3, 5, 5)
    assert_same_function(local_attention.local_attention, by_shifting, *arguments)


@pytest.mark.parametrize("limit", [10_000, 100])
def test_attention_to_filled_slots_whole_and_in_chunks(monkeypatch, limit):
    monkeypatch.setattr(attention, "_MAX_SCORES", limit)
    arguments = normal(2, 13, 8), *normal(2, 2, 3, 13, 8)

    def plain(query, key, value):
        parts = (x.reshape(2, -1, 2, 4) for x in (query, key[:, :2], value[:, :2]))
        return jax.nn.dot_product_attention(*parts).reshape(query.shape)

    assert_same_function(partial(attention.masked_slot_attention, heads=2, filled=2, drop=None), plain, *arguments)
    running = jax.jit(partial(attention.online_slot_attention, heads=2))(*arguments, filled=2)
    np.testing.assert_allclose(running, plain(*arguments), atol=1e-5)


@pytest.mark.parametrize("kernel", ["xla", "cudnn"])
def test_fused_attention(monkeypatch, kernel):
    if kernel == "cudnn" and cuda_compute_capability() < 8:
        pytest.skip("needs an NVIDIA GPU since Ampere")
    fused = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, **rest: fused(*x, **rest | {"implementation": kernel})
    )
    shapes = (2, 3, 5, 24), (2, 45, 24), (2, 45, 12)  # Odd lengths, heads of 12 channels, and narrower values.
    arguments = [jnp.asarray(normal(*shape), jnp.bfloat16) for shape in shapes]
    first, scattered = np.arange(45) < np.array([[30], [45]]), normal(2, 45) > 0

    def value_and_gradients(attend):
        result, pull_back = jax.vjp(partial(attend, heads=2), *arguments)
        return np.concatenate([np.float32(x).ravel() for x in (result, *pull_back(arguments[0][..., :12]))])

    for valid, attend in (
        (np.ones((2, 45), bool), fused_attention.cudnn_attention),
        (first, partial(fused_attention.cudnn_attention, key_counts=first.sum(1))),
        (scattered, partial(fused_attention.cudnn_attention_to_valid, valid=jnp.asarray(scattered))),
    ):
        bias = np.where(valid, 0, attention.EXCLUDED)[:, None, None]
        plain = value_and_gradients(partial(attention.global_attention, bias=bias))
        np.testing.assert_allclose(value_and_gradients(attend), plain, atol=0.06, rtol=0.03)


def test_the_memory_of_attention_grows_with_the_frame_and_not_with_its_square():
    def bytes_needed(side):
        def loss(x, offset_scores):
            return (
                attention.global_attention(x, x, x, 1) * local_attention.local_attention(x, x, x, offset_scores)
            ).sum()

        shapes = (jax.ShapeDtypeStruct((1, side, side, *rest), jnp.float32) for rest in ((8,), (1, 15, 15)))
        return jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert bytes_needed(128) < 5 * bytes_needed(64)
