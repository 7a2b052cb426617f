"""Global attention as plain matrix products, with float32 scores and softmax."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

EXCLUDED = -1e30  # Finite, so that a row with nothing to attend to gives no NaN.
_MAX_SCORES = 2**22  # Per example and head, at one time.
Drop = Callable[[Array], Array]


def split_heads(x: Array, heads: int) -> Array:
    """(B, ..., C) -> (B, heads, positions, C / heads)."""
    return x.reshape(x.shape[0], -1, heads, x.shape[-1] // heads).swapaxes(1, 2)


def _joined(x: Array, query: Array) -> Array:
    """(B, heads, positions, d) -> the query's (B, ..., heads * d)."""
    return x.swapaxes(1, 2).reshape(*query.shape[:-1], -1)


def attention_scores(query: Array, key: Array, heads: int) -> Array:
    """(B, heads, queries, keys)."""
    scaled = split_heads(query, heads) * (query.shape[-1] // heads) ** -0.5
    return jnp.einsum("bhqd,bhkd->bhqk", scaled, split_heads(key, heads), preferred_element_type=jnp.float32)


def _in_chunks(attend: Callable[[Array], Array], query: Array, keys: int) -> Array:
    """Takes so few queries at a time that memory stays linear in the size of a frame, in the backward pass too."""
    flat = lax.collapse(query, 1, -1)
    count = math.ceil(flat.shape[1] * keys / _MAX_SCORES)
    if count == 1:
        return attend(query)
    chunks = jnp.pad(flat, ((0, 0), (0, -flat.shape[1] % count), (0, 0))).reshape(len(flat), count, -1, flat.shape[2])
    results = lax.map(jax.checkpoint(attend, prevent_cse=False), chunks.swapaxes(0, 1)).swapaxes(0, 1)
    return lax.collapse(results, 1, 3)[:, : flat.shape[1]].reshape(*query.shape[:-1], -1)


def global_attention(
    query: Array, key: Array, value: Array, heads: int, bias: Array | None = None, drop: Drop | None = None
) -> Array:
    """Every query attends to every key.

    query: (B, ..., D); key: (B, ..., D); value: (B, ..., C). Returns the query's (B, ..., C).
    bias is added to the scores (B, heads, queries, keys), and `drop` is applied to their softmax. With `drop` or a
    bias that differs among the queries, the whole matrix is held.
    """

    def attend(query: Array) -> Array:
        scores = attention_scores(query, key, heads)
        weights = jax.nn.softmax(scores if bias is None else scores + bias)
        return _joined((drop(weights) if drop else weights).astype(value.dtype) @ split_heads(value, heads), query)

    whole = drop or (bias is not None and bias.ndim > 1)
    return attend(query) if whole else _in_chunks(attend, query, math.prod(key.shape[1:-1]))


def cudnn_attention(query: Array, key: Array, value: Array, heads: int, filled: Array | None = None) -> Array:
    """Global attention in cuDNN's fused kernel, which needs 16-bit floats and values as wide as the keys.

    With `filled`, only so many slots of key and value (B, slots, ..., D) count.
    """
    lengths = None if filled is None else jnp.full(len(query), filled * math.prod(key.shape[2:-1]), jnp.int32)
    parts = [x.reshape(len(x), -1, heads, x.shape[-1] // heads) for x in (query, key, value)]
    return jax.nn.dot_product_attention(*parts, key_value_seq_lengths=lengths, implementation="cudnn").reshape(
        query.shape
    )


def masked_slot_attention(
    query: Array, key: Array, value: Array, heads: int, filled: Array, drop: Drop | None
) -> Array:
    """Global attention to the first `filled` slots of key (B, slots, ..., D) and value (B, slots, ..., C)."""
    bias = jnp.repeat(jnp.where(jnp.arange(key.shape[1]) < filled, 0, EXCLUDED), math.prod(key.shape[2:-1]))
    return global_attention(query, key, value, heads, bias if key.shape[1] > 1 else None, drop)


def running_slot_attention(query: Array, key: Array, value: Array, heads: int, filled: Array) -> Array:
    """The same, without a derivative: slot by slot with a running softmax, so that an empty slot costs nothing."""
    if key.shape[1] == 1:
        return global_attention(query, key, value, heads)

    def attend(query: Array) -> Array:
        def add(slot: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, result = sums
            scores = attention_scores(query, key[:, slot], heads)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            values = split_heads(value[:, slot], heads)
            part = jnp.matmul(weights.astype(value.dtype), values, preferred_element_type=jnp.float32)
            return new_peak, total * fade + weights.sum(-1, keepdims=True), result * fade + part

        zeros = jnp.zeros((len(query), heads, math.prod(query.shape[1:-1]), value.shape[-1] // heads))
        _, total, result = lax.fori_loop(0, filled, add, (zeros[..., :1] + EXCLUDED, zeros[..., :1], zeros))
        return _joined((result / total).astype(value.dtype), query)

    return _in_chunks(attend, query, math.prod(key.shape[2:-1]))
