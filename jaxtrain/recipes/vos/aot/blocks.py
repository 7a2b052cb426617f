"""The blocks that carry labels from remembered frames to the current one: AOT's LSTT and DeAOT's GPM.

All maps are (B, h, w, C) on the stride-16 grid. A block works in two halves. `prepare` finds the frame's query and
whatever its memory entry needs besides the labels; `__call__` then reads a memory. `entry` can therefore run between
the halves (a reference frame, which reads itself) or after them (once the frame's labels are predicted).
Module names are those of the original's checkpoints.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.activations import gelu, silu
from jaxtrain.nn.attention import cudnn_attention, global_attention, masked_slot_attention, running_slot_attention
from jaxtrain.nn.layers import Conv, Dropout, Linear, fan_in_bias, uniform
from jaxtrain.nn.local_attention import local_attention
from jaxtrain.nn.norms import GroupNorm, LayerNorm
from jaxtrain.recipes.vos.aot.memory import Entry, Memory

WINDOW = 15
_PATH, _CHANNELS = (1, 2, 3), (1, 2)
_ATTENTIONS = ("long_term", "short_term", "self")


class Kept(NamedTuple):
    """What a block keeps of a frame until its labels are known."""

    query: Array
    visual: Array
    identity: Array | None = None


class Dropouts(NamedTuple):
    """The config's `model.dropout`."""

    path: float
    path_rises: bool
    path_on_memory: bool
    channel: float
    input: float
    identity: float
    long: float
    short: float


def _cat(*maps: Array) -> Array:
    return jnp.concatenate(maps, axis=-1)


def _depthwise(features: int, name: str) -> Conv:
    return Conv(features, 5, depthwise=True, use_bias=False, name=name)


def position_embedding(height: int, width: int, channels: int) -> np.ndarray:
    """(height, width, channels): sines and cosines of the row, then of the column."""
    index = np.arange(channels // 2)

    def waves(length: int) -> np.ndarray:
        angle = 2 * np.pi * np.arange(length)[:, None] / (length - 1 + 1e-6) / 1e4 ** (2 * (index // 2) / len(index))
        return np.where(index % 2 == 0, np.sin(angle), np.cos(angle))

    return np.concatenate(np.broadcast_arrays(waves(height)[:, None], waves(width)[None]), axis=-1)


class _OffsetScores(nn.Module):
    """Query (B, h, w, D) -> each head's score for each offset of the window, (B, h, w, heads, n, n)."""

    heads: int

    @nn.compact
    def __call__(self, query: Array) -> Array:
        size = query.shape[-1] // self.heads
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (1, 1, size, self.heads * WINDOW**2))
        bias = fan_in_bias(self, kernel).astype(query.dtype).reshape(self.heads, WINDOW, WINDOW)
        per_head = kernel.astype(query.dtype).reshape(size, *bias.shape)
        return jnp.einsum("byxhd,dhij->byxhij", query.reshape(*query.shape[:3], self.heads, size), per_head) + bias


class _MemoryDropout(nn.Module):
    """Dropout on what a block has read from its memories, for one stream."""

    rates: Dropouts

    @nn.compact
    def __call__(self, x: Array, keys: Array | None) -> Array:
        rates = self.rates
        return (Dropout(rates.path, _PATH) if rates.path_on_memory else Dropout(max(rates.long, rates.short)))(x, keys)


class _Recall(nn.Module):
    """Attention of a query to the long-term memory and, in a window, to the short-term one."""

    heads: int
    rates: Dropouts
    offset_values: bool
    fused: bool = False

    @nn.compact
    def __call__(self, query: Array, memory: Memory, keys: Array | None) -> tuple[Array, Array]:
        long_drop, short_drop = (
            partial(Dropout(rate), keys=keys) if rate else None for rate in (self.rates.long, self.rates.short)
        )
        scores, values = _OffsetScores(self.heads, name="relative_emb_k")(query), None
        if self.offset_values:
            shape = (self.heads, query.shape[-1] // self.heads, WINDOW**2)
            xavier = uniform((6 / ((shape[0] + shape[1]) * shape[2])) ** 0.5)
            values = self.param("relative_emb_v", xavier, shape).astype(query.dtype).reshape(*shape[:2], WINDOW, WINDOW)
        long = running_slot_attention if keys is None else partial(masked_slot_attention, drop=long_drop)
        long = cudnn_attention if self.fused and not long_drop else long
        return (
            long(query, *memory.long, self.heads, memory.filled),
            local_attention(query, *memory.short, scores, values, short_drop),
        )


class LSTTBlock(nn.Module):
    """Self-attention, long- and short-term attention, and a convolutional feed-forward layer."""

    width: int
    heads: int
    rates: Dropouts
    fused: bool

    def setup(self) -> None:
        width = self.width
        self.norm1, self.norm2, self.norm3 = LayerNorm(), LayerNorm(), LayerNorm()
        self.self_query, self.self_key, self.self_value = (Linear(width, name=f"self_attn.linear_{x}") for x in "QKV")
        self.self_out = Linear(width, name="self_attn.projection")
        self.query, self.value = Linear(width, name="linear_Q"), Linear(width, name="linear_V")
        self.long_out = Linear(width, name="long_term_attn.projection")
        self.short_out = Linear(width, name="short_term_attn.projection")
        self.recall = _Recall(self.heads, self.rates, offset_values=True, fused=self.fused, name="short_term_attn")
        self.drop_recalled = _MemoryDropout(self.rates)
        self.linear1, self.linear2 = Linear(4 * width), Linear(width)
        self.hidden_norm = GroupNorm(32, name="activation.gn")
        self.hidden_conv = _depthwise(4 * width, "activation.conv")
        self.drop_self, self.drop_feed_forward = Dropout(self.rates.path, _PATH), Dropout(self.rates.path, _PATH)

    def prepare(self, x: Array, keys: Array | None) -> tuple[Array, Kept]:
        y = self.norm1(x)
        placed = y + jnp.asarray(position_embedding(*y.shape[1:]), y.dtype)[None]
        attend = cudnn_attention if self.fused else global_attention
        attended = attend(self.self_query(placed), self.self_key(placed), self.self_value(y), self.heads)
        x = x + self.drop_self(self.self_out(attended), keys)
        y = self.norm2(x)
        return x, Kept(self.query(y), y)

    def entry(self, kept: Kept, identities: Array) -> Entry:
        return Entry(kept.query, self.value(kept.visual + identities))

    def __call__(self, x: Array, kept: Kept, memory: Memory, keys: Array | None) -> Array:
        long, short = self.recall(kept.query, memory, keys)
        x = x + self.drop_recalled(self.long_out(long) + self.short_out(short), keys)
        hidden = gelu(self.hidden_norm(self.linear1(self.norm3(x))))
        return x + self.drop_feed_forward(self.linear2(self.hidden_conv(hidden)), keys)


class GPMBlock(nn.Module):
    """Gated propagation of a visual and an identity stream, which share their attention weights.

    The state is both streams side by side, (B, h, w, 2 * width). The first block gets the visual stream alone.
    """

    width: int
    first: bool
    rates: Dropouts

    def setup(self) -> None:
        key_size, wide = self.width // 2, 2 * self.width
        self.norm1, self.norm2, self.id_norm1, self.id_norm2 = LayerNorm(), LayerNorm(), LayerNorm(), LayerNorm()
        self.query_and_value = Linear(key_size + wide, name="linear_QV")
        self.gate, self.id_gate = Linear(wide, name="linear_U"), Linear(wide, name="linear_ID_U")
        self.id_value = Linear(wide, name="linear_ID_V")
        self.recall = _Recall(1, self.rates, offset_values=False, name="short_term_attn")
        self.out_convs = {name: _depthwise(2 * wide, f"{name}_attn.dw_conv.conv") for name in _ATTENTIONS}
        self.out_drops = {name: Dropout(self.rates.channel, _CHANNELS) for name in _ATTENTIONS}
        self.out_linears = {name: Linear(wide, name=f"{name}_attn.projection") for name in _ATTENTIONS}
        self.self_query = Linear(key_size, name="self_attn.linear_QK")
        self.self_values = [Linear(wide, name=f"self_attn.linear_V{stream}") for stream in (1, 2)]
        self.self_gates = [Linear(wide, name=f"self_attn.linear_U{stream}") for stream in (1, 2)]
        self.drop_recalled = [_MemoryDropout(self.rates) for _ in range(2)]
        self.drop_self = [Dropout(self.rates.path, _PATH) for _ in range(2)]

    def prepare(self, x: Array, keys: Array | None) -> tuple[tuple[Array, Array], Kept]:
        y = self.norm1(x[..., : self.width])
        query, value = jnp.split(self.query_and_value(y), [self.width // 2], axis=-1)
        gate = silu(self.gate(y))
        if self.first:
            return (_cat(x, jnp.zeros_like(x)), _cat(gate, jnp.ones_like(gate))), Kept(query, silu(value))
        identity = self.id_norm1(x[..., self.width :])
        return (x, _cat(gate, silu(self.id_gate(identity)))), Kept(query, silu(value), identity)

    def entry(self, kept: Kept, identities: Array) -> Entry:
        identities = identities if kept.identity is None else _cat(kept.identity, identities)
        return Entry(kept.query, _cat(kept.visual, silu(self.id_value(identities))))

    def __call__(self, prepared: tuple[Array, Array], kept: Kept, memory: Memory, keys: Array | None) -> Array:
        x, gate = prepared
        long, short = self.recall(kept.query, memory, keys)
        recalled = self._out("long_term", long * gate, keys) + self._out("short_term", short * gate, keys)
        x = x + _per_stream(self.drop_recalled, recalled, keys)

        streams = self.norm2(x[..., : self.width]), self.id_norm2(x[..., self.width :])
        query = self.self_query(_cat(*streams))
        value, gate = (
            silu(_cat(*(linear(stream) for linear, stream in zip(linears, streams, strict=True))))
            for linears in (self.self_values, self.self_gates)
        )
        attended = self._out("self", global_attention(query, query, value, 1) * gate, keys)
        return x + _per_stream(self.drop_self, attended, keys)

    def _out(self, attention: str, gated: Array, keys: Array | None) -> Array:
        """A gated attention result (B, h, w, 4 * width) -> the update of both streams."""
        return self.out_linears[attention](self.out_drops[attention](self.out_convs[attention](gated), keys))


def _per_stream(dropouts: Sequence[nn.Module], x: Array, keys: Array | None) -> Array:
    return _cat(*(drop(stream, keys) for drop, stream in zip(dropouts, jnp.split(x, 2, axis=-1), strict=True)))
