"""Conditions a frame's features on an object's memory. O is the number of objects, and N that of a frame's tokens."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxtrain.nn.activations import relu
from jaxtrain.nn.attention import EXCLUDED, global_attention
from jaxtrain.nn.conv import matmul
from jaxtrain.nn.fused_attention import cudnn_attention, cudnn_attention_to_valid, fits_cudnn
from jaxtrain.nn.layers import Dropout, Linear
from jaxtrain.nn.norms import LayerNorm
from jaxtrain.recipes.vos.sam2.positions import pairs_apart, rotate, sine_code

_MAX_SCORES = 2**21  # For one object at one time.


class MemoryTokens(NamedTuple):
    """What the cross-attention reads. A key, before its projection, is the value plus its code."""

    entries: Array  # (O, slots, N, M)
    entry_codes: Array  # (O, slots, M): the code of each slot's time. That of the position is added later.
    entry_valid: Array  # (O, slots)
    pointers: Array  # (O, P, M)
    pointer_codes: Array  # (O, P, M)
    pointer_valid: Array  # (O, P)


class _Affine(NamedTuple):
    kernel: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return matmul(x, self.kernel.astype(x.dtype)) + self.bias.astype(x.dtype)


class _RotaryAttention(nn.Module):
    """The parameters of one attention with a single head, whose keys and values have `source_width` channels."""

    width: int
    source_width: int
    dropout: float
    fused: bool

    def setup(self) -> None:
        def affine(name: str, inputs: int) -> _Affine:
            kernel = self.param(f"{name}.kernel", nn.initializers.xavier_uniform(), (inputs, self.width))
            return _Affine(kernel, self.param(f"{name}.bias", nn.initializers.zeros, (self.width,)))

        # Reordering the channels of queries and keys alike leaves their products as they are.
        self.to_query = _Affine(*map(pairs_apart, affine("q_proj", self.width)))
        self.to_key = _Affine(*map(pairs_apart, affine("k_proj", self.source_width)))
        self.to_value = affine("v_proj", self.source_width)
        self.to_output = affine("o_proj", self.width)
        self.drop_weights = Dropout(self.dropout)

    def queries(self, x: Array) -> Array:
        return rotate(self.to_query(x))

    def project_mean(self, mean: Array, weight_sum: Array | float = 1.0) -> Array:
        """Applies the value and output projections, as one matrix, to the weighted mean of the unprojected values."""
        kernel = self.to_value.kernel @ self.to_output.kernel
        bias = weight_sum * (self.to_value.bias @ self.to_output.kernel) + self.to_output.bias
        return _Affine(kernel, bias)(mean)

    def attend(self, queries: Array, keys: Array, values: Array, valid: Array | None, rng_keys: Array | None) -> Array:
        """Attends to the `valid` (O, keys) keys in one piece, which can be differentiated."""
        drops = rng_keys is not None and self.dropout
        if self.fused and not drops:
            if valid is None:
                return self.project_mean(cudnn_attention(queries, keys, values, 1))
            return self.project_mean(cudnn_attention_to_valid(queries, keys, values, 1, valid))
        bias = None if valid is None else jnp.where(valid, 0, EXCLUDED)[:, None, None]
        if not drops:
            return self.project_mean(global_attention(queries, keys, values, 1, bias))
        # Dropout leaves weights that do not sum to 1. A channel of ones measures their sum, which scales the bias.
        with_ones = jnp.pad(values, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        mean = global_attention(queries, keys, with_ones, 1, bias, lambda weights: self.drop_weights(weights, rng_keys))
        return self.project_mean(mean[..., :-1], mean[..., -1:])

    def attend_to_self(self, x: Array, rng_keys: Array | None) -> Array:
        return self.attend(self.queries(x), rotate(self.to_key(x)), x, None, rng_keys)

    def _entry_keys(self, entries: Array, codes: Array) -> Array:
        positions = sine_code(math.isqrt(entries.shape[-2]), entries.shape[-1])
        return rotate(self.to_key(entries + (positions + codes[..., None, :]).astype(entries.dtype)))

    def _pointer_keys(self, memory: MemoryTokens) -> Array:
        return self.to_key(memory.pointers + memory.pointer_codes.astype(memory.pointers.dtype))

    def attend_to_memory(self, queries: Array, memory: MemoryTokens, rng_keys: Array | None) -> Array:
        entry_keys = lax.collapse(self._entry_keys(memory.entries, memory.entry_codes), 1, 3)
        keys = jnp.concatenate([entry_keys, self._pointer_keys(memory)], axis=1)
        values = jnp.concatenate([lax.collapse(memory.entries, 1, 3), memory.pointers], axis=1)
        valid = jnp.concatenate([memory.entry_valid.repeat(memory.entries.shape[2], 1), memory.pointer_valid], axis=1)
        return self.attend(queries, keys, values, valid, rng_keys)

    def attend_slot_by_slot(self, queries: Array, memory: MemoryTokens) -> Array:
        """Attends with a running softmax, for inference. The valid slots come first, and the others cost nothing."""
        objects, _, tokens, memory_width = memory.entries.shape
        chunks = math.gcd(tokens, 1 << max(0, math.ceil(math.log2(tokens**2 / _MAX_SCORES))))
        queries = jnp.broadcast_to(queries * self.width**-0.5, (objects, tokens, self.width))
        queries = queries.reshape(objects, chunks, -1, self.width).swapaxes(0, 1)

        def add(sums: _SoftmaxSums, keys: Array, values: Array, valid: Array | None = None) -> _SoftmaxSums:
            return lax.map(lambda chunk: _add_keys(chunk[0], chunk[1], keys, values, valid), (sums, queries))

        def add_slot(slot: Array, sums: _SoftmaxSums) -> _SoftmaxSums:
            entries = memory.entries[:, slot]
            keys = self._entry_keys(entries, memory.entry_codes[:, slot])
            is_valid = memory.entry_valid[:, slot, None, None]
            return optax.tree.where(is_valid, add(sums, keys, entries), sums)

        zeros = jnp.zeros((*queries.shape[:3], 1))
        sums = _SoftmaxSums(zeros + EXCLUDED, zeros, jnp.zeros((*queries.shape[:3], memory_width)))
        sums = lax.fori_loop(0, memory.entry_valid.sum(1).max(), add_slot, sums)
        sums = add(sums, self._pointer_keys(memory), memory.pointers, memory.pointer_valid)
        mean = (sums.weighted_values / sums.weights).swapaxes(0, 1).reshape(objects, tokens, memory_width)
        return self.project_mean(mean.astype(queries.dtype))


class _SoftmaxSums(NamedTuple):
    """For each query, the sums of a softmax whose weights are exp(score - peak)."""

    peak: Array
    weights: Array
    weighted_values: Array


def _add_keys(sums: _SoftmaxSums, queries: Array, keys: Array, values: Array, valid: Array | None) -> _SoftmaxSums:
    scores = jnp.einsum("oqd,okd->oqk", queries, keys, preferred_element_type=jnp.float32)
    if valid is not None:
        scores = jnp.where(valid[:, None], scores, EXCLUDED)
    peak = jnp.maximum(sums.peak, scores.max(-1, keepdims=True))
    weights, fade = jnp.exp(scores - peak), jnp.exp(sums.peak - peak)
    weighted = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
    return _SoftmaxSums(
        peak, fade * sums.weights + weights.sum(-1, keepdims=True), fade * sums.weighted_values + weighted
    )


class Prepared(NamedTuple):
    """A layer's state before it reads the memory. The first layer's is the same for all objects."""

    x: Array  # (O or 1, N, C)
    queries: Array


class _Layer(nn.Module):
    width: int
    dropout: float
    fused: bool

    def setup(self) -> None:
        self.self_attn = _RotaryAttention(self.width, self.width, self.dropout, self.fused)
        self.cross_attn_image = _RotaryAttention(self.width, self.width // 4, self.dropout, self.fused)
        self.layer_norm1, self.layer_norm2, self.layer_norm3 = LayerNorm(), LayerNorm(), LayerNorm()
        self.linear1, self.linear2 = Linear(8 * self.width), Linear(self.width)
        self.drop_self, self.drop_cross = Dropout(self.dropout), Dropout(self.dropout)
        self.drop_hidden, self.drop_output = Dropout(self.dropout), Dropout(self.dropout)

    def prepare(self, x: Array, keys: Array | None) -> Prepared:
        x += self.drop_self(self.self_attn.attend_to_self(self.layer_norm1(x), keys), keys)
        return Prepared(x, self.cross_attn_image.queries(self.layer_norm2(x)))

    def finish(self, prepared: Prepared, memory: MemoryTokens, keys: Array | None, differentiable: bool) -> Array:
        if differentiable or self.fused:
            read = self.cross_attn_image.attend_to_memory(prepared.queries, memory, keys)
        else:
            read = self.cross_attn_image.attend_slot_by_slot(prepared.queries, memory)
        x = prepared.x + self.drop_cross(read, keys)
        hidden = self.drop_hidden(relu(self.linear1(self.layer_norm3(x))), keys)
        return x + self.drop_output(self.linear2(hidden), keys)


class MemoryAttention(nn.Module):
    width: int
    depth: int
    dropout: float
    fused_attention: bool = False

    def setup(self) -> None:
        fused = self.fused_attention and fits_cudnn(self.width)
        self.stack = [_Layer(self.width, self.dropout, fused, name=f"layers.{index}") for index in range(self.depth)]
        self.layer_norm = LayerNorm()

    def prepare(self, features: Array, keys: Array | None = None) -> Prepared:
        """Does the work on features (O or 1, g, g, C) that needs no memory."""
        positions = sine_code(features.shape[1], self.width).astype(features.dtype)
        return self.stack[0].prepare(lax.collapse(features, 1, 3) + 0.1 * positions, keys)

    def __call__(
        self, prepared: Prepared, memory: MemoryTokens, keys: Array | None = None, *, differentiable: bool
    ) -> Array:
        """Returns the conditioned features (O, g, g, C)."""
        x = self.stack[0].finish(prepared, memory, keys, differentiable)
        for layer in self.stack[1:]:
            x = layer.finish(layer.prepare(x, keys), memory, keys, differentiable)
        side = math.isqrt(x.shape[1])
        return self.layer_norm(x).reshape(-1, side, side, self.width)
