"""The two-way transformer that turns an object's features and prompts into four masks and their scores."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.activations import gelu, relu
from jaxtrain.nn.attention import EXCLUDED, global_attention
from jaxtrain.nn.conv import einsum_to_float32
from jaxtrain.nn.layers import Expand, Linear
from jaxtrain.nn.norms import LayerNorm
from jaxtrain.recipes.vos.sam2.prompt_encoder import embedding

MASKS = 4  # Mask 0 answers an unambiguous prompt. The others are the three readings of an ambiguous one.
_CHANNELS_PER_HEAD = 32


class Mlp3(nn.Module):
    outputs: int
    initial_bias: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for name in ("proj_in", "layers.0"):
            x = relu(Linear(x.shape[-1], name=name)(x))
        return Linear(self.outputs, bias_init=nn.initializers.constant(self.initial_bias), name="proj_out")(x)


class _Attention(nn.Module):
    narrowing: int = 2  # How many times narrower than its input it is inside.

    @nn.compact
    def __call__(self, query: Array, key: Array, value: Array, bias: Array | None = None) -> Array:
        width = query.shape[-1]
        inputs = zip(("q_proj", "k_proj", "v_proj"), (query, key, value), strict=True)
        query, key, value = (Linear(width // self.narrowing, name=name)(x) for name, x in inputs)
        return Linear(width, name="o_proj")(global_attention(query, key, value, width // _CHANNELS_PER_HEAD, bias))


class _Codes(NamedTuple):
    """What every layer adds to its queries and keys."""

    of_tokens: Array
    of_image: Array
    token_bias: Array  # Excludes the padding among the tokens.


class _TwoWayLayer(nn.Module):
    is_first: bool

    @nn.compact
    def __call__(self, tokens: Array, image: Array, codes: _Codes) -> tuple[Array, Array]:
        self_attention = _Attention(narrowing=1, name="self_attn")
        if self.is_first:
            tokens = self_attention(tokens, tokens, tokens, codes.token_bias)
        else:
            coded = tokens + codes.of_tokens
            tokens += self_attention(coded, coded, tokens, codes.token_bias)
        tokens = LayerNorm(name="layer_norm1")(tokens)

        coded_image = image + codes.of_image
        tokens += _Attention(name="cross_attn_token_to_image")(tokens + codes.of_tokens, coded_image, image)
        tokens = LayerNorm(name="layer_norm2")(tokens)

        width = tokens.shape[-1]
        tokens += Linear(width, name="mlp.proj_out")(relu(Linear(8 * width, name="mlp.proj_in")(tokens)))
        tokens = LayerNorm(name="layer_norm3")(tokens)

        to_tokens = _Attention(name="cross_attn_image_to_token")
        image += to_tokens(coded_image, tokens + codes.of_tokens, tokens, codes.token_bias)
        return tokens, LayerNorm(name="layer_norm4")(image)


class _TwoWayTransformer(nn.Module):
    @nn.compact
    def __call__(self, image: Array, codes: _Codes) -> tuple[Array, Array]:
        tokens = codes.of_tokens
        for index in range(2):
            tokens, image = _TwoWayLayer(index == 0, name=f"layers.{index}")(tokens, image, codes)
        tokens += _Attention(name="final_attn_token_to_image")(tokens + codes.of_tokens, image + codes.of_image, image)
        return LayerNorm(name="layer_norm_final_attn")(tokens), image


class Decoded(NamedTuple):
    """The decoder's results before its map is enlarged."""

    image: Array  # (O, g, g, C)
    mask_tokens: Array  # (O, 4, C)
    ious: Array  # Float32 (O, 4): the IoU that each mask is expected to have with the truth.
    score: Array  # Float32 (O,): the logit of the object's being in the frame.


class MaskDecoder(nn.Module):
    width: int

    def setup(self) -> None:
        counts = {"obj_score_token": 1, "iou_token": 1, "mask_tokens": MASKS}
        self.output_tokens = jnp.concatenate([embedding(self, name, rows, self.width) for name, rows in counts.items()])
        self.transformer = _TwoWayTransformer()
        self.iou_prediction_head = Mlp3(MASKS)
        # An object that is scored absent gives its mask no gradient, so a random network starts out finding all.
        self.pred_obj_score_head = Mlp3(1, initial_bias=3.0)
        self.upscale_conv1, self.upscale_conv2 = Expand(self.width // 4, 2), Expand(self.width // 8, 2)
        self.upscale_layer_norm = LayerNorm(1e-6)
        self.hypernetworks = [
            Mlp3(self.width // 8, name=f"output_hypernetworks_mlps.{index}") for index in range(MASKS)
        ]

    def __call__(self, image: Array, image_code: Array, prompt_tokens: Array, counts: Array) -> Decoded:
        """Takes the map (O, g, g, C) with its dense prompt, its code (g * g, C), and `PromptEncoder.tokens`."""
        output_tokens = jnp.broadcast_to(self.output_tokens, (len(image), *self.output_tokens.shape))
        tokens = jnp.concatenate([output_tokens, prompt_tokens], axis=1).astype(image.dtype)
        counts = jnp.pad(counts, ((0, 0), (len(self.output_tokens), 0)), constant_values=True)
        codes = _Codes(tokens, image_code.astype(image.dtype), jnp.where(counts, 0, EXCLUDED)[:, None, None])
        tokens, flat_image = self.transformer(lax.collapse(image, 1, 3), codes)
        ious = jax.nn.sigmoid(self.iou_prediction_head(tokens[:, 1]).astype(jnp.float32))
        score = self.pred_obj_score_head(tokens[:, 0])[:, 0].astype(jnp.float32)
        return Decoded(flat_image.reshape(image.shape), tokens[:, 2 : 2 + MASKS], ious, score)

    def masks(self, decoded: Decoded, stride4: Array, stride8: Array) -> Array:
        """Returns the four masks' logits, float32 (O, 4, S / 4, S / 4)."""
        x = gelu(self.upscale_layer_norm(self.upscale_conv1(decoded.image) + stride8))
        x = gelu(self.upscale_conv2(x) + stride4)
        filters = jnp.stack(
            [mlp(decoded.mask_tokens[:, index]) for index, mlp in enumerate(self.hypernetworks)], axis=1
        )
        return einsum_to_float32("okc,ohwc->okhw", filters, x)
