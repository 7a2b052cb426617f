"""The mean of the k largest values, for a traced k, which may change without a recompilation."""

import jax.numpy as jnp
from jax import Array, lax


def top_k_mean(values: Array, k: Array) -> Array:
    """Returns the mean (B,) of the `k` largest of the non-negative float32 `values` (B, N), for a scalar k in 1..N.

    Non-negative floats are ordered like their bit patterns, so the k-th largest is found bit by bit, which is much
    faster than sorting. Values that tie with it share the remaining weight.
    """
    bits = lax.bitcast_convert_type(lax.stop_gradient(jnp.abs(values)), jnp.int32)

    def try_bit(index: Array, threshold: Array) -> Array:
        candidate = threshold | (1 << (30 - index))
        count_at_least = (bits >= candidate).sum(1, keepdims=True)
        return jnp.where(count_at_least >= k, candidate, threshold)

    threshold = lax.fori_loop(0, 31, try_bit, jnp.zeros((len(values), 1), jnp.int32))
    above = bits > threshold
    tied = bits == threshold
    tie_weight = (k - above.sum(1, keepdims=True)) / tied.sum(1, keepdims=True)
    return (values * (above + tied * tie_weight)).sum(1) / k
