"""Global and windowed attention as plain matrix products, with float32 scores and softmax."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Finite, so that a row with nothing to attend to gives no NaN.
_EXCLUDED = -1e30
Drop = Callable[[Array], Array]


def _keep(weights: Array) -> Array:
    return weights


def _heads(x: Array, heads: int) -> Array:
    """(B, ..., C) -> (B, heads, positions, C / heads)."""
    return x.reshape(x.shape[0], -1, heads, x.shape[-1] // heads).swapaxes(1, 2)


def _joined(x: Array, query: Array) -> Array:
    """(B, heads, positions, d) -> the query's (B, ..., heads * d)."""
    return x.swapaxes(1, 2).reshape(*query.shape[:-1], -1)


def _scores(query: Array, key: Array, heads: int) -> Array:
    scaled = _heads(query, heads) * (query.shape[-1] // heads) ** -0.5
    return jnp.einsum("bhqd,bhkd->bhqk", scaled, _heads(key, heads), preferred_element_type=jnp.float32)


def global_attention(
    query: Array, key: Array, value: Array, heads: int, bias: Array | None = None, drop: Drop = _keep
) -> Array:
    """Every query attends to every key.

    query: (B, ..., D); key: (B, ..., D); value: (B, ..., C). Returns the query's (B, ..., C).
    bias is added to the scores (B, heads, queries, keys), and `drop` is applied to their softmax.
    """
    scores = _scores(query, key, heads) if bias is None else _scores(query, key, heads) + bias
    return _joined(drop(jax.nn.softmax(scores)).astype(value.dtype) @ _heads(value, heads), query)


def slot_attention(query: Array, key: Array, value: Array, heads: int, filled: Array, drop: Drop | None) -> Array:
    """Global attention to the first `filled` slots of key (B, slots, ..., D) and value (B, slots, ..., C).

    Without `drop` it is for inference only: it goes slot by slot with a running softmax, so an empty slot costs
    nothing and only one slot's scores exist at a time.
    """
    slots = key.shape[1]
    if slots == 1:
        return global_attention(query, key, value, heads, drop=drop or _keep)
    if drop:
        bias = jnp.repeat(jnp.where(jnp.arange(slots) < filled, 0, _EXCLUDED), math.prod(key.shape[2:-1]))
        return global_attention(query, key, value, heads, bias, drop)

    def add(slot: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, result = sums
        scores = _scores(query, key[:, slot], heads)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        part = jnp.matmul(
            weights.astype(value.dtype), _heads(value[:, slot], heads), preferred_element_type=jnp.float32
        )
        return new_peak, total * fade + weights.sum(-1, keepdims=True), result * fade + part

    zeros = jnp.zeros((len(query), heads, math.prod(query.shape[1:-1]), value.shape[-1] // heads))
    _, total, result = jax.lax.fori_loop(0, filled, add, (zeros[..., :1] + _EXCLUDED, zeros[..., :1], zeros))
    return _joined((result / total).astype(value.dtype), query)


def _offset_table(length: int, window: int) -> np.ndarray:
    """(length, window, length): 1 where query position + offset = key position."""
    position = np.arange(length)
    return (position[:, None, None] + np.arange(window)[:, None] - window // 2 == position).astype(np.float32)


def local_attention(
    query: Array,
    key: Array,
    value: Array,
    offset_scores: Array,
    offset_values: Array | None = None,
    drop: Drop | None = None,
) -> Array:
    """Each query attends to the n x n keys around its own position that lie on the grid.

    query, key: (B, H, W, D); value: (B, H, W, C). Returns (B, H, W, C).
    offset_scores: (B, H, W, heads, n, n), added to the score of the key at each offset.
    offset_values: (heads, C / heads, n, n), added to the value at each offset.

    Computed as the full matrix under a mask, which beats gathering the windows on grids of video size.
    """
    batch, height, width, heads, window, _ = offset_scores.shape
    row_table, column_table = _offset_table(height, window), _offset_table(width, window)
    inside = (row_table.sum(1)[:, None, :, None], column_table.sum(1)[None, :, None, :])
    rows, columns = jnp.asarray(row_table, value.dtype), jnp.asarray(column_table, value.dtype)

    bias = jnp.einsum("byxhij,xjX->bhyxiX", offset_scores, columns)
    bias = jnp.einsum("bhyxiX,yiY->bhyxYX", bias, rows)
    bias = jnp.where(jnp.logical_and(*inside), bias.astype(jnp.float32), _EXCLUDED)
    scores = _scores(query, key, heads) + bias.reshape(batch, heads, height * width, height * width)
    weights = (drop or _keep)(jax.nn.softmax(scores)).astype(value.dtype)
    result = weights @ _heads(value, heads)
    if offset_values is not None:
        by_offset = jnp.einsum("bhyxYX,yiY->bhyxiX", weights.reshape(bias.shape), rows)
        by_offset = jnp.einsum("bhyxiX,xjX->bhyxij", by_offset, columns)
        result += jnp.einsum("bhyxij,hcij->bhyxc", by_offset, offset_values).reshape(result.shape)
    return _joined(result, query)
