"""Multi-head global attention, with the scores and the softmax in float32."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.conv import einsum_to_float32

EXCLUDED = -1e30  # The score of a masked key. It is finite, so that a fully masked row gives no NaN.
_MAX_SCORES = 2**22  # At most this many scores are in memory at once, for each example and head.
DropoutFunction = Callable[[Array], Array]


def split_heads(x: Array, heads: int) -> Array:
    """Reshapes (B, ..., C) to (B, heads, positions, C / heads)."""
    return x.reshape(x.shape[0], -1, heads, x.shape[-1] // heads).swapaxes(1, 2)


def _merge_heads(x: Array, query: Array) -> Array:
    """Reshapes (B, heads, positions, d) to (B, ..., heads * d), with the query's spatial axes."""
    return x.swapaxes(1, 2).reshape(*query.shape[:-1], -1)


def attention_scores(query: Array, key: Array, heads: int) -> Array:
    """Returns the scaled dot products of query and key, both (B, ..., D), as float32 (B, heads, queries, keys)."""
    scaled_query = split_heads(query, heads) * (query.shape[-1] // heads) ** -0.5
    return einsum_to_float32("bhqd,bhkd->bhqk", scaled_query, split_heads(key, heads))


def _attend_in_chunks(attend: Callable[[Array], Array], query: Array, key_count: int) -> Array:
    """Applies `attend` to chunks of the queries, so that memory is linear in their number, in the backward pass too."""
    flat_query = lax.collapse(query, 1, -1)
    batch, query_count, channels = flat_query.shape
    chunk_count = math.ceil(query_count * key_count / _MAX_SCORES)
    if chunk_count == 1:
        return attend(query)
    padded = jnp.pad(flat_query, ((0, 0), (0, -query_count % chunk_count), (0, 0)))
    chunks = padded.reshape(batch, chunk_count, -1, channels).swapaxes(0, 1)
    outputs = lax.map(jax.checkpoint(attend, prevent_cse=False), chunks).swapaxes(0, 1)
    return lax.collapse(outputs, 1, 3)[:, :query_count].reshape(*query.shape[:-1], -1)


def global_attention(
    query: Array, key: Array, value: Array, heads: int, bias: Array | None = None, drop: DropoutFunction | None = None
) -> Array:
    """Returns the attention of every query (B, ..., D) to every key (B, ..., D), over values (B, ..., C).

    The result is (B, ..., C), with the query's spatial axes. `bias` is added to the scores (B, heads, queries, keys),
    and `drop` is applied to their softmax. With `drop`, or a bias of more than one axis, all scores are held at once.
    """

    def attend(query: Array) -> Array:
        scores = attention_scores(query, key, heads)
        if bias is not None:
            scores += bias
        weights = jax.nn.softmax(scores)
        if drop:
            weights = drop(weights)
        return _merge_heads(weights.astype(value.dtype) @ split_heads(value, heads), query)

    if drop or (bias is not None and bias.ndim > 1):
        return attend(query)
    return _attend_in_chunks(attend, query, key_count=math.prod(key.shape[1:-1]))


def masked_slot_attention(
    query: Array, key: Array, value: Array, heads: int, filled: Array, drop: DropoutFunction | None
) -> Array:
    """Returns global attention to the first `filled` slots of key (B, slots, ..., D) and value (B, slots, ..., C)."""
    slots = key.shape[1]
    slot_bias = jnp.where(jnp.arange(slots) < filled, 0, EXCLUDED)
    bias = jnp.repeat(slot_bias, math.prod(key.shape[2:-1]))
    return global_attention(query, key, value, heads, bias if slots > 1 else None, drop)


def online_slot_attention(query: Array, key: Array, value: Array, heads: int, filled: Array) -> Array:
    """Returns the same as `masked_slot_attention`, by an online softmax over the slots, so empty ones cost nothing.

    It is for inference: the loop's length is traced, which rules out reverse-mode differentiation.
    """
    if key.shape[1] == 1:
        return global_attention(query, key, value, heads)

    def attend(query: Array) -> Array:
        def add_slot(slot: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            max_score, denominator, numerator = carry
            scores = attention_scores(query, key[:, slot], heads)
            new_max_score = jnp.maximum(max_score, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_max_score)
            rescaling = jnp.exp(max_score - new_max_score)
            values = split_heads(value[:, slot], heads)
            weighted_values = jnp.matmul(weights.astype(value.dtype), values, preferred_element_type=jnp.float32)
            denominator = denominator * rescaling + weights.sum(-1, keepdims=True)
            numerator = numerator * rescaling + weighted_values
            return new_max_score, denominator, numerator

        zeros = jnp.zeros((len(query), heads, math.prod(query.shape[1:-1]), value.shape[-1] // heads))
        initial = zeros[..., :1] + EXCLUDED, zeros[..., :1], zeros
        _, denominator, numerator = lax.fori_loop(0, filled, add_slot, initial)
        return _merge_heads((numerator / denominator).astype(value.dtype), query)

    return _attend_in_chunks(attend, query, key_count=math.prod(key.shape[2:-1]))
