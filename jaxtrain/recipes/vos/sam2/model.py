"""The SAM 2.1 network. S is the side of its input, g = S / 16 that of its grid, and O the number of objects."""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxtrain.nn.backbones import hiera
from jaxtrain.nn.conv import matmul
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.nn.layers import Conv, Linear
from jaxtrain.nn.resize import upsample_2x
from jaxtrain.recipes.vos.sam2.mask_decoder import MASKS, Decoded, MaskDecoder, Mlp3
from jaxtrain.recipes.vos.sam2.memory_attention import MemoryAttention, MemoryTokens, Prepared
from jaxtrain.recipes.vos.sam2.memory_encoder import MemoryEncoder
from jaxtrain.recipes.vos.sam2.positions import time_code
from jaxtrain.recipes.vos.sam2.prompt_encoder import NO_POINT, PromptEncoder
from jaxtrain.trees import Variables

ABSENT_LOGIT = -1024.0  # Fills the mask of an object that is not in the frame.
GIVEN_LOGIT = 10.0  # A given mask's logits and score are this or its negative.
RECENT_ENTRIES = 6  # So many tracked frames' entries are read.
POINTER_REACH = 16  # Pointers are read from fewer than so many frames back.


@dataclass(frozen=True)
class Architecture:
    encoder: hiera.HieraSize
    width: int = 256
    memory_layers: int = 4
    fuser_layers: int = 2


ARCHITECTURES = {name: Architecture(size) for name, size in hiera.SIZES.items()}
# For tests. It has no published weights.
ARCHITECTURES["micro"] = Architecture(hiera.HieraSize(8, 1, (1, 1, 1, 1), (), (8, 4, 4, 2)), 32, 1, 1)


class Features(NamedTuple):
    """A frame's maps, which all objects share."""

    stride4: Array  # (B, S / 4, S / 4, C / 8)
    stride8: Array  # (B, S / 8, S / 8, C / 4)
    top: Array  # (B, g, g, C)


class Memory(NamedTuple):
    """The frames that each object reads."""

    entries: Array  # (O, slots, g * g, C / 4)
    entry_distances: Array  # (O, slots): how many frames back a tracked one lies, or 0 for a prompted one.
    entry_valid: Array  # (O, slots)
    pointers: Array  # (O, P, C)
    pointer_distances: Array  # (O, P): how far back, as a share of the longest reach.
    pointer_valid: Array  # (O, P)


class Choice(NamedTuple):
    """Which of the decoder's masks stands for an object."""

    candidates: Array  # Boolean (O, 4): those that compete.
    best: Array  # (O,): the candidate with the highest predicted IoU.
    pointer: Array  # (O, C): a summary of the object for the memory.


class _Projection(nn.Module):
    """The parameters of a 1x1 convolution, so that two in a row can be applied as one matrix."""

    features: int

    @nn.compact
    def __call__(self, inputs: int) -> tuple[Array, Array]:
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (1, 1, inputs, self.features))
        return kernel[0, 0], self.param("bias", nn.initializers.zeros, (self.features,))


def _project_twice(x: Array, first: _Projection, second: _Projection) -> Array:
    (kernel, bias), (next_kernel, next_bias) = first(x.shape[-1]), second(first.features)
    return matmul(x, (kernel @ next_kernel).astype(x.dtype)) + (bias @ next_kernel + next_bias).astype(x.dtype)


class Sam2(nn.Module):
    """`keys` are one random key for each row of a batch, or None for no dropout."""

    architecture: Architecture
    dtype: DTypeLike = jnp.float32
    dropout: float = 0.0
    drop_path: float = 0.0
    fused_attention: bool = False

    def setup(self) -> None:
        width = self.architecture.width
        self.backbone = hiera.Hiera(
            self.architecture.encoder, self.drop_path, self.fused_attention, name="vision_encoder.backbone"
        )
        self.neck32, self.neck16 = (Conv(width, name=f"vision_encoder.neck.convs.{index}") for index in (0, 1))
        self.neck8, self.neck4 = (_Projection(width, name=f"vision_encoder.neck.convs.{index}") for index in (2, 3))
        self.narrow4 = _Projection(width // 8, name="mask_decoder.conv_s0")
        self.narrow8 = _Projection(width // 4, name="mask_decoder.conv_s1")
        self.prompt_encoder = PromptEncoder(width)
        self.mask_downsample = Conv(1, 4, stride=4, padding=0)
        self.mask_decoder = MaskDecoder(width)
        self.object_pointer_proj = Mlp3(width)
        self.memory_encoder = MemoryEncoder(width, self.architecture.fuser_layers)
        self.memory_attention = MemoryAttention(
            width, self.architecture.memory_layers, self.dropout, self.fused_attention
        )
        self.temporal_positional_encoding_projection_layer = Linear(width // 4)

        init = nn.initializers.truncated_normal(0.02)
        self.entry_times = self.param(
            "memory_temporal_positional_encoding", init, (RECENT_ENTRIES + 1, 1, 1, width // 4)
        )
        self.no_memory = self.param("no_memory_embedding", init, (1, 1, width))
        self.no_object = self.param("no_object_pointer", init, (1, width))
        self.occlusion = self.param("occlusion_spatial_embedding_parameter", init, (1, width // 4))
        # The published files hold these two, which nothing reads. They are kept so that exports have every tensor.
        self.variable("constants", "no_memory_positional_encoding", jnp.zeros, (1, 1, width))
        self.variable("constants", "shared_image_embedding.positional_embedding", jnp.zeros, (2, width // 2))

    @nn.nowrap
    def random_variables(self, key: Array) -> Variables:
        return dict(self.init(key, jnp.zeros((1, 32, 32, 3))))

    def __call__(self, images: Array) -> Array:
        """Touches every variable, which `init` needs."""
        features, masks, one = self.encode(images), images[..., 0], jnp.ones((1, 1), bool)
        entry = self.remember(self.project_for_memory(features.top), masks, jnp.zeros(1))
        memory = Memory(entry[:, None], jnp.zeros((1, 1), int), one, self.no_object[:, None], jnp.zeros((1, 1)), one)
        image = self.read_memory(self.prepare_reading(features.top), memory, differentiable=True)
        decoded = self.decode(image + self.dense_prompt(self.mask_as_logits(masks)), no_points(1))
        return self.masks(decoded, features).sum() + self.choose(decoded, one[0]).pointer.sum()

    def encode(self, images: Array, keys: Array | None = None) -> Features:
        """images: (B, S, S, 3), RGB in 0..255."""
        stride4, stride8, stride16, stride32 = self.backbone(imagenet_normalise(images).astype(self.dtype), keys)
        return Features(
            _project_twice(stride4, self.neck4, self.narrow4),
            _project_twice(stride8, self.neck8, self.narrow8),
            self.neck16(stride16) + upsample_2x(self.neck32(stride32)),
        )

    def without_memory(self, top: Array) -> Array:
        """Returns the decoder's map for an object's first prompt."""
        return top + self.no_memory.astype(top.dtype)

    def prepare_reading(self, top: Array, keys: Array | None = None) -> Prepared:
        return self.memory_attention.prepare(top, keys)

    def read_memory(
        self, prepared: Prepared, memory: Memory, keys: Array | None = None, *, differentiable: bool
    ) -> Array:
        """Returns the decoder's map (O, g, g, C) for a frame that is tracked."""
        objects, _, width = memory.pointers.shape
        parts = width // memory.entries.shape[-1]  # A pointer is cut into tokens as wide as an entry's.
        pointer_codes = self.temporal_positional_encoding_projection_layer(time_code(memory.pointer_distances, width))
        tokens = MemoryTokens(
            memory.entries.astype(self.dtype),
            self.entry_times[(memory.entry_distances - 1) % len(self.entry_times), 0, 0],
            memory.entry_valid,
            memory.pointers.reshape(objects, -1, width // parts).astype(self.dtype),
            pointer_codes.repeat(parts, axis=1),
            memory.pointer_valid.repeat(parts, axis=1),
        )
        return self.memory_attention(prepared, tokens, keys, differentiable=differentiable)

    def mask_as_logits(self, masks: Array) -> Array:
        """Brings given masks (O, S, S) of 0 and 1 into the form of `dense_prompt`'s input."""
        return self.mask_downsample(masks[..., None].astype(self.dtype))[..., 0]

    def dense_prompt(self, logits: Array | None) -> Array:
        """Returns what to add to the decoder's map, for an object's earlier logits (O, S / 4, S / 4) or for none."""
        return self.prompt_encoder.dense(None if logits is None else logits.astype(self.dtype)).astype(self.dtype)

    def decode(self, image: Array, points: Array) -> Decoded:
        """Takes the map (O, g, g, C) with its dense prompt added, and points (O, P, 3) as x, y and label."""
        side = image.shape[1]
        tokens, counts = self.prompt_encoder.tokens(points, 16 * side)
        return self.mask_decoder(image, self.prompt_encoder.grid_code(side), tokens, counts)

    def masks(self, decoded: Decoded, features: Features) -> Array:
        return self.mask_decoder.masks(decoded, features.stride4, features.stride8)

    def choose(self, decoded: Decoded, ambiguous: Array) -> Choice:
        """Masks 1 to 3 compete for the objects whose prompt is `ambiguous` (O,), and the others get mask 0."""
        candidates = (jnp.arange(MASKS) > 0) == ambiguous[:, None]
        index = jnp.where(candidates, decoded.ious, -1).argmax(1)
        pointer = self.object_pointer_proj(take_each(decoded.mask_tokens, index))
        return Choice(candidates, index, self.pointer_if_present(pointer, decoded.score))

    def pointer_if_present(self, pointer: Array, score: Array) -> Array:
        return jnp.where(score[:, None] > 0, pointer, self.no_object.astype(pointer.dtype))

    def project_for_memory(self, top: Array) -> Array:
        return self.memory_encoder.project(top)

    def remember(self, projected: Array, masks: Array, score: Array) -> Array:
        """Returns the memory entries (O, g * g, C / 4) of masks (O, S, S) in [0, 1]."""
        entries = self.memory_encoder(projected, masks)
        return entries + jnp.where(score[:, None, None] > 0, 0, self.occlusion).astype(entries.dtype)


def no_points(objects: int, slots: int = 1) -> Array:
    return jnp.full((objects, slots, 3), NO_POINT, jnp.float32)


def is_ambiguous(points: Array) -> Array:
    """Whether each object has at most one point. A box is two."""
    return (points[..., 2] != NO_POINT).sum(-1) <= 1


def take_each(options: Array, index: Array) -> Array:
    """Returns options[o, index[o]] for each object o. Unlike indexing, its gradient is no scatter."""
    chosen = jax.nn.one_hot(index, options.shape[1], dtype=bool)
    return jnp.where(chosen.reshape(*chosen.shape, *[1] * (options.ndim - 2)), options, 0).sum(1)
