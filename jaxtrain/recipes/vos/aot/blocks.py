"""The blocks that propagate labels from the memory to the current frame: AOT's LSTT and DeAOT's GPM.

All maps are (B, h, w, C) on the stride-16 grid. A block works in two halves. `prepare` computes the frame's query and
everything else that its memory entry needs besides the labels; `__call__` then attends to a memory. `make_entry` can
therefore run between the halves, for a reference frame, which attends to itself, or after them, once the frame's
labels have been predicted.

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
from jaxtrain.nn.attention import global_attention, masked_slot_attention, online_slot_attention
from jaxtrain.nn.fused_attention import cudnn_attention, fits_cudnn, maybe_fused_attention
from jaxtrain.nn.layers import Conv, Dropout, Linear, fan_in_bias, uniform
from jaxtrain.nn.local_attention import local_attention
from jaxtrain.nn.norms import GroupNorm, LayerNorm
from jaxtrain.recipes.vos.aot.memory import Entry, Memory

WINDOW = 15  # The side of the short-term attention's window.
_DropPath = partial(Dropout, shared_axes=(1, 2, 3))
_ChannelDropout = partial(Dropout, shared_axes=(1, 2))
_GPM_ATTENTIONS = ("long_term", "short_term", "self")


class PendingEntry(NamedTuple):
    """The features from which a block makes a frame's memory entry, once the frame's labels are known."""

    query: Array  # It becomes the entry's key.
    visual: Array
    identity: Array | None = None  # Only the GPM blocks after the first have an identity stream.


class DropoutRates(NamedTuple):
    """The config's `model.dropout` section."""

    path: float
    path_rises: bool
    path_on_memory: bool
    channel: float
    input: float
    identity: float
    long: float
    short: float


def _concat(*maps: Array) -> Array:
    return jnp.concatenate(maps, axis=-1)


def _depthwise_conv(features: int, name: str) -> Conv:
    return Conv(features, 5, depthwise=True, use_bias=False, name=name)


def position_embedding(height: int, width: int, channels: int) -> np.ndarray:
    """Returns a sinusoidal embedding (height, width, channels): half of the channels for rows, and half for columns."""
    channel = np.arange(channels // 2)
    wavelengths = 1e4 ** (2 * (channel // 2) / len(channel))

    def embed_axis(length: int) -> np.ndarray:
        angles = 2 * np.pi * np.arange(length)[:, None] / (length - 1 + 1e-6) / wavelengths
        return np.where(channel % 2 == 0, np.sin(angles), np.cos(angles))

    return np.concatenate(np.broadcast_arrays(embed_axis(height)[:, None], embed_axis(width)[None]), axis=-1)


class _RelativePositionScores(nn.Module):
    """A linear map from the query (B, h, w, D) to each head's score for each offset, (B, h, w, heads, n, n)."""

    heads: int

    @nn.compact
    def __call__(self, query: Array) -> Array:
        head_size = query.shape[-1] // self.heads
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (1, 1, head_size, self.heads * WINDOW**2))
        bias = fan_in_bias(self, kernel).astype(query.dtype).reshape(self.heads, WINDOW, WINDOW)
        head_kernels = kernel.astype(query.dtype).reshape(head_size, *bias.shape)
        head_queries = query.reshape(*query.shape[:3], self.heads, head_size)
        return jnp.einsum("byxhd,dhij->byxhij", head_queries, head_kernels) + bias


class _MemoryDropout(nn.Module):
    """Stochastic depth or plain dropout on what one stream has read from the memory."""

    rates: DropoutRates

    @nn.compact
    def __call__(self, x: Array, keys: Array | None) -> Array:
        if self.rates.path_on_memory:
            return _DropPath(self.rates.path)(x, keys)
        return Dropout(max(self.rates.long, self.rates.short))(x, keys)


class _MemoryAttention(nn.Module):
    """Global attention to the long-term memory, and windowed attention to the short-term memory."""

    heads: int
    rates: DropoutRates
    offset_values: bool  # Whether a relative position embedding is added to the short-term values.
    fused: bool = False

    @nn.compact
    def __call__(self, query: Array, memory: Memory, keys: Array | None) -> tuple[Array, Array]:
        """Returns the long-term and the short-term result, both (B, h, w, C)."""
        long_dropout = partial(Dropout(self.rates.long), keys=keys) if self.rates.long else None
        short_dropout = partial(Dropout(self.rates.short), keys=keys) if self.rates.short else None
        offset_scores = _RelativePositionScores(self.heads, name="relative_emb_k")(query)
        offset_values = self._relative_position_values(query) if self.offset_values else None

        long_inputs = query, memory.long.key, memory.long.value, self.heads, memory.filled
        if self.fused and not long_dropout and fits_cudnn(query.shape[-1] // self.heads):
            cells = query.shape[1] * query.shape[2]
            long_term = cudnn_attention(query, *memory.long, self.heads, key_counts=memory.filled * cells)
        elif keys is None:
            long_term = online_slot_attention(*long_inputs)
        else:
            long_term = masked_slot_attention(*long_inputs, long_dropout)
        short_term = local_attention(query, *memory.short, offset_scores, offset_values, short_dropout)
        return long_term, short_term

    def _relative_position_values(self, query: Array) -> Array:
        head_size = query.shape[-1] // self.heads
        # This is PyTorch's Xavier initialisation of a tensor with three axes.
        init = uniform((6 / ((self.heads + head_size) * WINDOW**2)) ** 0.5)
        embedding = self.param("relative_emb_v", init, (self.heads, head_size, WINDOW**2))
        return embedding.astype(query.dtype).reshape(self.heads, head_size, WINDOW, WINDOW)


class LSTTBlock(nn.Module):
    """AOT's long short-term transformer: self-attention, memory attention and a convolutional feed-forward layer."""

    width: int
    heads: int
    rates: DropoutRates
    fused: bool  # Whether global attention uses cuDNN's fused kernel.

    def setup(self) -> None:
        width = self.width
        self.norm1 = LayerNorm()
        self.self_query = Linear(width, name="self_attn.linear_Q")
        self.self_key = Linear(width, name="self_attn.linear_K")
        self.self_value = Linear(width, name="self_attn.linear_V")
        self.self_out = Linear(width, name="self_attn.projection")
        self.drop_self = _DropPath(self.rates.path)

        self.norm2 = LayerNorm()
        self.query = Linear(width, name="linear_Q")
        self.value = Linear(width, name="linear_V")
        self.recall = _MemoryAttention(
            self.heads, self.rates, offset_values=True, fused=self.fused, name="short_term_attn"
        )
        self.long_out = Linear(width, name="long_term_attn.projection")
        self.short_out = Linear(width, name="short_term_attn.projection")
        self.drop_recalled = _MemoryDropout(self.rates)

        self.norm3 = LayerNorm()
        self.linear1 = Linear(4 * width)
        self.hidden_norm = GroupNorm(32, name="activation.gn")
        self.hidden_conv = _depthwise_conv(4 * width, "activation.conv")
        self.linear2 = Linear(width)
        self.drop_feed_forward = _DropPath(self.rates.path)

    def prepare(self, x: Array, keys: Array | None) -> tuple[Array, PendingEntry]:
        """Applies self-attention, and returns the first two arguments of `__call__`."""
        y = self.norm1(x)
        with_position = y + jnp.asarray(position_embedding(*y.shape[1:]), y.dtype)[None]
        attend = partial(maybe_fused_attention, fused=self.fused)
        attended = attend(self.self_query(with_position), self.self_key(with_position), self.self_value(y), self.heads)
        x = x + self.drop_self(self.self_out(attended), keys)
        y = self.norm2(x)
        return x, PendingEntry(query=self.query(y), visual=y)

    def make_entry(self, kept: PendingEntry, identities: Array) -> Entry:
        """Returns the frame's memory entry, given the identity embedding (B, h, w, width) of its labels."""
        return Entry(kept.query, self.value(kept.visual + identities))

    def __call__(self, x: Array, kept: PendingEntry, memory: Memory, keys: Array | None) -> Array:
        long_term, short_term = self.recall(kept.query, memory, keys)
        x = x + self.drop_recalled(self.long_out(long_term) + self.short_out(short_term), keys)
        hidden = gelu(self.hidden_norm(self.linear1(self.norm3(x))))
        return x + self.drop_feed_forward(self.linear2(self.hidden_conv(hidden)), keys)


class GPMBlock(nn.Module):
    """DeAOT's gated propagation module, in which a visual and an identity stream share their attention weights.

    The streams are concatenated to (B, h, w, 2 * width). The first block's input is the visual stream alone.
    """

    width: int
    first: bool
    rates: DropoutRates

    def setup(self) -> None:
        key_width = self.width // 2
        value_width = 2 * self.width  # Each stream has values and a gate of this width.
        self.norm1 = LayerNorm()
        self.id_norm1 = LayerNorm()
        self.query_and_value = Linear(key_width + value_width, name="linear_QV")
        self.id_value = Linear(value_width, name="linear_ID_V")
        self.gate = Linear(value_width, name="linear_U")
        self.id_gate = Linear(value_width, name="linear_ID_U")
        self.recall = _MemoryAttention(1, self.rates, offset_values=False, name="short_term_attn")
        self.drop_recalled = [_MemoryDropout(self.rates) for _ in range(2)]

        self.norm2 = LayerNorm()
        self.id_norm2 = LayerNorm()
        self.self_query = Linear(key_width, name="self_attn.linear_QK")
        self.self_values = [Linear(value_width, name=f"self_attn.linear_V{stream}") for stream in (1, 2)]
        self.self_gates = [Linear(value_width, name=f"self_attn.linear_U{stream}") for stream in (1, 2)]
        self.drop_self = [_DropPath(self.rates.path) for _ in range(2)]

        names = _GPM_ATTENTIONS
        self.out_convs = {name: _depthwise_conv(2 * value_width, f"{name}_attn.dw_conv.conv") for name in names}
        self.out_drops = {name: _ChannelDropout(self.rates.channel) for name in names}
        self.out_linears = {name: Linear(2 * self.width, name=f"{name}_attn.projection") for name in names}

    def prepare(self, x: Array, keys: Array | None) -> tuple[tuple[Array, Array], PendingEntry]:
        """Returns the first two arguments of `__call__`: both streams with their gates, and the kept features."""
        visual = self.norm1(x[..., : self.width])
        query, value = jnp.split(self.query_and_value(visual), [self.width // 2], axis=-1)
        visual_gate = silu(self.gate(visual))
        if self.first:
            identity = None
            streams = _concat(x, jnp.zeros_like(x))
            identity_gate = jnp.ones_like(visual_gate)
        else:
            identity = self.id_norm1(x[..., self.width :])
            streams = x
            identity_gate = silu(self.id_gate(identity))
        return (streams, _concat(visual_gate, identity_gate)), PendingEntry(query, silu(value), identity)

    def make_entry(self, kept: PendingEntry, identities: Array) -> Entry:
        """Returns the frame's memory entry, given the identity embedding (B, h, w, width) of its labels."""
        if kept.identity is not None:
            identities = _concat(kept.identity, identities)
        return Entry(kept.query, _concat(kept.visual, silu(self.id_value(identities))))

    def __call__(self, prepared: tuple[Array, Array], kept: PendingEntry, memory: Memory, keys: Array | None) -> Array:
        x, gate = prepared
        long_term, short_term = self.recall(kept.query, memory, keys)
        update = self._project("long_term", long_term * gate, keys)
        update += self._project("short_term", short_term * gate, keys)
        x = x + _dropout_per_stream(self.drop_recalled, update, keys)

        visual = self.norm2(x[..., : self.width])
        identity = self.id_norm2(x[..., self.width :])
        query = self.self_query(_concat(visual, identity))
        value = silu(_concat(self.self_values[0](visual), self.self_values[1](identity)))
        gate = silu(_concat(self.self_gates[0](visual), self.self_gates[1](identity)))
        update = self._project("self", global_attention(query, query, value, heads=1) * gate, keys)
        return x + _dropout_per_stream(self.drop_self, update, keys)

    def _project(self, attention: str, gated: Array, keys: Array | None) -> Array:
        """Maps an attention's gated result (B, h, w, 4 * width) to the update (B, h, w, 2 * width) of both streams."""
        hidden = self.out_convs[attention](gated)
        return self.out_linears[attention](self.out_drops[attention](hidden, keys))


def _dropout_per_stream(dropouts: Sequence[nn.Module], x: Array, keys: Array | None) -> Array:
    visual, identity = jnp.split(x, 2, axis=-1)
    return _concat(dropouts[0](visual, keys), dropouts[1](identity, keys))
