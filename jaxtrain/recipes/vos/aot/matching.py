"""DeAOT with a direct path for labels (`model.matching`), which makes it a nearest-neighbour tracker before training.

DeAOT carries each object in channels of its own, so it learns every skill once for each of its ten identities. The
path here treats all objects with the same weights: it matches the encoder's features with the memory's, scores each
object from its matches, and enlarges the scores along the image's edges. DeAOT's own output is added, from zero.

C is the number of identity channels, and (h, w) the grid at stride 16.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.activations import relu
from jaxtrain.nn.conv import einsum_to_float32
from jaxtrain.nn.layers import Conv, Linear
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.vos.aot.memory import Entry, Memory
from jaxtrain.recipes.vos.aot.model import STRIDE, ConvNormReLU, Features, Segmenter

_SHARPNESS = 45.0  # A match's weight falls by a factor of e when its cosine similarity falls by 1 / this.
# A match also fades with its distance in cells. Each part of the memory is read with a short and with a long reach.
_REACHES = {"reference": (6.0, 100.0), "long_term": (4.0, 100.0), "short_term": (1.5, 5.0)}
_NO_MATCH = 1e-15  # A gradient divides by its square, which must not underflow.
_LEAST_SHARE = 1e-3
_SCORER_WIDTH = 32
_GUIDE_WIDTH = 32
_UPSAMPLING_WINDOW = 5


class _WithMatching(NamedTuple):
    """What DeAOT passes from one of its methods to the next, beside the direct path's counterpart."""

    deaot: Any
    matching: Any


def _squared_distances(height: int, width: int) -> Array:
    """Returns (h * w, h * w), in cells."""
    rows, columns = jnp.indices((height, width), jnp.float32).reshape(2, -1)
    return (rows[:, None] - rows) ** 2 + (columns[:, None] - columns) ** 2


class _Matcher(nn.Module):
    """Sums, for each cell and object, the weights of the cell's matches with that object in the memory."""

    @nn.compact
    def __call__(self, query: Array, memory: Memory, differentiable: bool) -> Array:
        """Takes unit vectors (B, h, w, D), and returns float32 (B, h, w, C, readings)."""
        sharpness = _SHARPNESS * jnp.exp(self.param("log_sharpness", nn.initializers.zeros, ()))
        reach_scales = jnp.exp(self.param("log_reaches", nn.initializers.zeros, (len(_REACHES), 2)))
        reaches = dict(zip(_REACHES, reach_scales * np.array(list(_REACHES.values()), np.float32), strict=True))
        distances = _squared_distances(*query.shape[1:3])

        def weights_of(key: Array) -> Array:
            flat_query, flat_key = lax.collapse(query, 1, 3), lax.collapse(key, 1, 3)
            cosines = einsum_to_float32("bqd,bkd->bqk", flat_query, flat_key)
            # No cosine exceeds 1, so unlike a softmax this needs no running maximum.
            return jnp.exp(sharpness * jnp.minimum(cosines - 1, 0))

        def read(weights: Array, shares: Array, part: str) -> Array:
            shares = lax.collapse(shares, 1, 3).astype(jnp.float32)
            return jnp.stack([(weights * jnp.exp(distances * (-0.5 / x**2))) @ shares for x in reaches[part]], axis=-1)

        def add_slot(slot: Array, total: Array) -> Array:
            reading = read(weights_of(memory.long.key[:, slot]), memory.long.value[:, slot], "long_term")
            return total + jnp.where(slot < memory.filled, reading, 0)

        reference_weights, reference_shares = weights_of(memory.long.key[:, 0]), memory.long.value[:, 0]
        long_term = read(reference_weights, reference_shares, "long_term")
        long_term = lax.fori_loop(1, memory.slots if differentiable else memory.filled, add_slot, long_term)
        readings = [
            read(reference_weights, reference_shares, "reference"),
            long_term / memory.filled,
            read(weights_of(memory.short.key), memory.short.value, "short_term"),
        ]
        return jnp.concatenate(readings, axis=-1).reshape(*query.shape[:3], memory.short.value.shape[-1], -1)


class _Matches(NamedTuple):
    sums: Array  # (B, h, w, C, readings), from `_Matcher`.
    previous: Array  # (B, h, w, C): each object's share of each cell in the short-term memory.


class _Scorer(nn.Module):
    """Returns logits (B, h, w, C): the pooled vote of the matches, and a correction that starts at zero."""

    @nn.compact
    def __call__(self, matches: _Matches, context: Array) -> Array:
        batch, height, width, channels, _ = matches.sums.shape
        totals = matches.sums.sum(3, keepdims=True) + _NO_MATCH
        shares = matches.sums / totals
        # The second reading of the short-term memory, and the first of the other parts, are the ones that vote.
        votes = matches.sums[..., 0] + matches.sums[..., 2] + matches.sums[..., 5]
        logits = jnp.log(votes / (votes.sum(3, keepdims=True) + _NO_MATCH) + _LEAST_SHARE)

        is_background = jnp.broadcast_to((np.arange(channels) == 0).astype(np.float32), logits.shape)
        clues = [
            2 * shares,
            jnp.log(shares + _LEAST_SHARE) / 4 + 1,
            jnp.broadcast_to(jnp.log(totals) / 8 + 0.5, shares.shape),
            jnp.stack([2 * matches.previous, is_background], axis=-1),
        ]
        x = jnp.moveaxis(jnp.concatenate(clues, axis=-1), 3, 1).astype(context.dtype)
        x = Conv(_SCORER_WIDTH, 3, name="conv1")(lax.collapse(x, 0, 2))
        x = relu(x + Linear(_SCORER_WIDTH, name="context")(context).repeat(channels, axis=0))
        # Each object also sees the strongest claim on the cell.
        rivals = x.reshape(batch, channels, height, width, -1).max(1)
        x = relu(
            Conv(_SCORER_WIDTH, 3, name="conv2")(x) + Linear(_SCORER_WIDTH, name="rivals")(rivals).repeat(channels, 0)
        )
        correction = Conv(1, kernel_init=nn.initializers.zeros, name="conv_out")(x)
        return logits + 2 * jnp.moveaxis(correction.reshape(batch, channels, height, width), 1, 3)


def upsample_along_edges(logits: Array, guide: Array) -> Array:
    """Doubles logits (B, h, w, C): each pixel averages nearby cells whose `guide` (B, 2h, 2w, D) is like its own."""
    batch, height, width, channels = logits.shape
    radius = _UPSAMPLING_WINDOW // 2

    def neighbours(x: Array) -> Array:
        padded = jnp.pad(x, ((0, 0), (radius, radius), (radius, radius), (0, 0)), "edge")
        offsets = np.ndindex(_UPSAMPLING_WINDOW, _UPSAMPLING_WINDOW)
        return jnp.stack([padded[:, y : y + height, x : x + width] for y, x in offsets], axis=3)

    pixels = guide.reshape(batch, height, 2, width, 2, -1).swapaxes(2, 3).reshape(batch, height, width, 4, -1)
    cells = pixels.mean(3)
    # This is minus half the squared distance, without the pixel's own length, which the softmax ignores.
    likeness = einsum_to_float32("bhwpd,bhwnd->bhwpn", pixels, neighbours(cells))
    likeness -= neighbours((cells.astype(jnp.float32) ** 2).sum(-1, keepdims=True) / 2).swapaxes(3, 4)
    pixel_offsets = np.array(list(np.ndindex(2, 2))) / 2 - 0.25
    cell_offsets = np.array(list(np.ndindex(_UPSAMPLING_WINDOW, _UPSAMPLING_WINDOW))) - radius
    distances = np.linalg.norm(pixel_offsets[:, None] - cell_offsets, axis=-1).astype(np.float32)
    enlarged = jax.nn.softmax(likeness - 2.5 * distances) @ neighbours(logits)
    return (
        enlarged.reshape(batch, height, width, 2, 2, channels).swapaxes(2, 3).reshape(batch, 2 * height, 2 * width, -1)
    )


class _GuidedDecoder(nn.Module):
    """DeAOT's feature pyramid, which here also sees the direct path's logits and guides their enlargement."""

    width: int

    @nn.compact
    def __call__(self, x: Array, matches: _Matches, features: Features) -> Array:
        def with_summary(x: Array, logits: Array) -> Array:
            probabilities = jax.nn.softmax(logits)
            summary = jnp.stack([1 - 2 * probabilities[..., 0], 2 * (probabilities**2).sum(-1) - 1], axis=-1)
            return jnp.concatenate([x, 2 * summary.astype(x.dtype)], axis=-1)

        x = ConvNormReLU(self.width, 1, name="conv_in")(x) + Conv(self.width, name="adapter_16x")(features.stride16)
        logits = _Scorer(name="scorer")(matches, x)
        x = ConvNormReLU(self.width, 3, name="conv_16x")(with_summary(x, logits))
        for stride, skip in ((8, features.stride8), (4, features.stride4)):
            x = Conv(self.width // 2, name=f"narrow_{stride}x")(with_summary(x, logits))
            x = bilinear(x, skip.shape[1:3], aligned=False) + Conv(self.width // 2, name=f"adapter_{stride}x")(skip)
            x = ConvNormReLU(self.width // 2, 3, name=f"conv_{stride}x")(x)
            logits = upsample_along_edges(logits, 0.3 * Conv(_GUIDE_WIDTH, name=f"guide_{stride}x")(x))
        return logits + Conv(logits.shape[-1], kernel_init=nn.initializers.zeros, name="conv_out")(x)


class _Keys(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Returns unit vectors, which at first are the encoder's own features."""
        x = x + Linear(x.shape[-1], nn.initializers.zeros, nn.initializers.zeros, name="projection")(x)
        return x * lax.rsqrt((x.astype(jnp.float32) ** 2).sum(-1, keepdims=True) + 1e-6).astype(x.dtype)


class MatchingSegmenter(Segmenter):
    """The direct path keeps a memory of its own, as one more block after DeAOT's."""

    def setup(self) -> None:
        super().setup()
        self.matching_keys = _Keys()
        self.matcher = _Matcher()
        self.guided_decoder = _GuidedDecoder(self.width)

    def encode(self, images: Array, keys: Array | None = None) -> Features:
        maps = self._feature_maps(images, keys)
        top: Any = _WithMatching(self.encoder_projector(maps[-1]), self.matching_keys(maps[-1]))
        return Features(maps[0], maps[1], maps[2], top)

    def embed(self, labels: Array, keys: Array | None = None) -> Any:
        """Also returns each identity's share (B, h, w, C) of each cell."""
        channels = self.max_objects + 1
        planes = labels if labels.ndim == 4 else labels[:, None] == np.arange(channels)[:, None, None]
        cells = planes.astype(self.dtype).reshape(len(labels), channels, -1, STRIDE, labels.shape[-1] // STRIDE, STRIDE)
        return _WithMatching(super().embed(labels, keys), jnp.moveaxis(cells.mean(3).mean(-1), 1, 3))

    def refer(self, top: Any, identities: Any, keys: Array | None = None) -> tuple[Any, list[Entry]]:
        x, entries = super().refer(top.deaot, identities.deaot, keys)
        entry = Entry(top.matching, identities.matching)
        return _WithMatching(x, self._match(top.matching, Memory.of(entry), keys)), [*entries, entry]

    def propagate(self, top: Any, memories: list[Memory], keys: Array | None = None) -> tuple[Any, list[Any]]:
        x, kept = super().propagate(top.deaot, memories[:-1], keys)
        return _WithMatching(x, self._match(top.matching, memories[-1], keys)), [*kept, top.matching]

    def entries(self, kept_by_block: list[Any], identities: Any) -> list[Entry]:
        return [*super().entries(kept_by_block[:-1], identities.deaot), Entry(kept_by_block[-1], identities.matching)]

    def decode(self, x: Any, features: Features) -> Array:
        return jnp.moveaxis(self.guided_decoder(x.deaot, x.matching, features), -1, 1)

    def _match(self, query: Array, memory: Memory, keys: Array | None) -> _Matches:
        return _Matches(self.matcher(query, memory, differentiable=keys is not None), memory.short.value)
