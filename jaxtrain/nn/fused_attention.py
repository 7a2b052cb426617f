"""Attention through cuDNN's fused kernel, with the padding that its limits on shapes ask for."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.attention import global_attention

_HEAD_MULTIPLE = 8
_LENGTH_MULTIPLE = 2  # The backward pass refuses odd lengths.


def cuda_compute_capability() -> float:
    """Returns an NVIDIA GPU's compute capability (7 is Volta, 8 Ampere and 9 Hopper), or 0 for any other device."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return float(capability) if "." in capability else 0


def fits_cudnn(head_size: int) -> bool:
    return head_size <= (256 if cuda_compute_capability() >= 9 else 128)


def _padded_heads(x: Array, heads: int, head_size: int) -> Array:
    """Reshapes (B, ..., C) to (B, positions, heads, head_size), with zeros after the positions and the channels."""
    x = x.reshape(len(x), -1, heads, x.shape[-1] // heads)
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _LENGTH_MULTIPLE), (0, 0), (0, head_size - x.shape[3])))


def cudnn_attention(query: Array, key: Array, value: Array, heads: int, key_counts: Array | None = None) -> Array:
    """Returns `global_attention` of 16-bit floats. Each example attends to its first `key_counts`, () or (B,), keys."""
    batch = len(key)
    query = jnp.broadcast_to(query, (batch, *query.shape[1:]))
    query_count, key_count = (math.prod(x.shape[1:-1]) for x in (query, key))
    key_size, value_size = (x.shape[-1] // heads for x in (key, value))
    head_size = math.ceil(max(key_size, value_size) / _HEAD_MULTIPLE) * _HEAD_MULTIPLE
    if key_counts is None and key_count % _LENGTH_MULTIPLE:
        key_counts = jnp.int32(key_count)
    output = jax.nn.dot_product_attention(
        *(_padded_heads(x, heads, head_size) for x in (query, key, value)),
        scale=key_size**-0.5,
        key_value_seq_lengths=None if key_counts is None else jnp.broadcast_to(key_counts, batch).astype(jnp.int32),
        implementation="cudnn",
    )
    return output[:, :query_count, :, :value_size].reshape(*query.shape[:-1], -1)


def cudnn_attention_to_valid(query: Array, key: Array, value: Array, heads: int, valid: Array) -> Array:
    """Attends to the `valid` (B, keys) rows of key and value (B, keys, ...). Moved to the front, they need no mask."""
    order = jnp.argsort(~valid, axis=1, stable=True)[..., None]
    key, value = (jnp.take_along_axis(x, order, axis=1) for x in (key, value))
    return cudnn_attention(query, key, value, heads, valid.sum(1))


def maybe_fused_attention(query: Array, key: Array, value: Array, heads: int, fused: bool) -> Array:
    """Returns `global_attention`, from cuDNN if that is wanted and this GPU takes the heads' size."""
    attend = cudnn_attention if fused and fits_cudnn(query.shape[-1] // heads) else global_attention
    return attend(query, key, value, heads)
