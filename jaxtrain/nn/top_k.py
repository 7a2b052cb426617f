"""The mean of the k largest values, for a k that may change without a recompilation."""

import jax.numpy as jnp
from jax import Array, lax


def top_k_mean(values: Array, k: Array) -> Array:
    """values: (B, N) float32, not negative; k: a scalar in 1..N. Returns (B,).

    Non-negative floats are ordered like their bit patterns, so the k-th largest is found bit by bit, which is much
    faster than sorting. Values that tie with it share the remaining weight.
    """
    bits = lax.bitcast_convert_type(lax.stop_gradient(jnp.abs(values)), jnp.int32)

    def try_bit(index: Array, threshold: Array) -> Array:
        raised = threshold | (1 << (30 - index))
        return jnp.where((bits >= raised).sum(1, keepdims=True) >= k, raised, threshold)

    threshold = lax.fori_loop(0, 31, try_bit, jnp.zeros((len(values), 1), jnp.int32))
    above, tied = bits > threshold, bits == threshold
    share = (k - above.sum(1, keepdims=True)) / tied.sum(1, keepdims=True)
    return (values * (above + tied * share)).sum(1) / k
