"""The encoder of BERT, ELECTRA, RoBERTa and DistilBERT, under the names that Hugging Face gives BERT's tensors."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxtrain.errors import require_choice
from jaxtrain.nn.activations import gelu
from jaxtrain.nn.attention import EXCLUDED, global_attention
from jaxtrain.nn.layers import Dropout, Linear
from jaxtrain.nn.norms import LayerNorm

FAMILIES = ("bert", "electra", "roberta", "xlm-roberta", "distilbert")
INIT = nn.initializers.normal(0.02)
Dense = partial(Linear, kernel_init=INIT, bias_init=nn.initializers.zeros)
_DISTILBERT_KEYS = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_layers": "num_hidden_layers"}
_DISTILBERT_KEYS |= {"n_heads": "num_attention_heads", "activation": "hidden_act", "dropout": "hidden_dropout_prob"}
_DISTILBERT_KEYS |= {"attention_dropout": "attention_probs_dropout_prob"}
_RENAMED = {r"\.gamma$": ".weight", r"\.beta$": ".bias", r"^transformer\.layer": "encoder.layer"}
_RENAMED |= {"q_lin": "self.query", "k_lin": "self.key", "v_lin": "self.value", "out_lin": "output.dense"}
_RENAMED |= {"sa_layer_norm": "attention.output.LayerNorm", "output_layer_norm": "output.LayerNorm"}
_RENAMED |= {r"ffn\.lin1": "intermediate.dense", r"ffn\.lin2": "output.dense"}


class Architecture(NamedTuple):
    words: int
    layers: int
    width: int
    heads: int
    inner_width: int
    embedding_width: int
    positions: int = 512
    first_position: int = 0
    types: int = 2
    epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1

    @classmethod
    def from_hub_config(cls, given: Mapping[str, Any]) -> Self:
        """From the contents of a model's config.json."""
        given = {_DISTILBERT_KEYS.get(key, key): value for key, value in given.items()}
        require_choice("model_type", family := given["model_type"], FAMILIES)
        require_choice("hidden_act", given.get("hidden_act", "gelu"), ["gelu"])
        require_choice("position_embedding_type", given.get("position_embedding_type", "absolute"), ["absolute"])
        return cls(
            words=given["vocab_size"],
            layers=given["num_hidden_layers"],
            width=given["hidden_size"],
            heads=given["num_attention_heads"],
            inner_width=given["intermediate_size"],
            embedding_width=given.get("embedding_size", given["hidden_size"]),
            positions=given["max_position_embeddings"],
            first_position=given.get("pad_token_id", 1) + 1 if "roberta" in family else 0,
            types=0 if family == "distilbert" else given.get("type_vocab_size", 2),
            epsilon=given.get("layer_norm_eps", 1e-12),
            dropout=given.get("hidden_dropout_prob", 0.1),
            attention_dropout=given.get("attention_probs_dropout_prob", 0.1),
        )


def bert_name(name: str) -> str:
    """What BERT calls a tensor of any of the family's files."""
    name = re.sub(rf"^({'|'.join(FAMILIES)})\.", "", name)
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


class _Layer(nn.Module):
    shape: Architecture

    @nn.compact
    def __call__(self, x: Array, bias: Array, keys: Array | None) -> Array:
        def added(name: str, x: Array, y: Array) -> Array:
            y = Dropout(self.shape.dropout, name=f"{name}.dropout")(
                Dense(self.shape.width, name=f"{name}.dense")(y), keys
            )
            return LayerNorm(self.shape.epsilon, name=f"{name}.LayerNorm")(x + y)

        query, key, value = (
            Dense(self.shape.width, name=f"attention.self.{name}")(x) for name in ("query", "key", "value")
        )
        drop = partial(Dropout(self.shape.attention_dropout, name="attention.dropout"), keys=keys)
        x = added("attention.output", x, global_attention(query, key, value, self.shape.heads, bias, drop))
        return added("output", x, gelu(Dense(self.shape.inner_width, name="intermediate.dense")(x)))


class Bert(nn.Module):
    shape: Architecture
    dtype: DTypeLike = jnp.float32
    rematerialise: bool = False  # The backward pass computes each layer again.

    @nn.compact
    def __call__(self, ids: Array, types: Array, lengths: Array, keys: Array | None = None) -> Array:
        """From (B, S), (B, S) and (B,), the last layer's (B, S, width). Dropout needs `keys` (B,)."""
        shape, size = self.shape, ids.shape[1]

        def table(name: str, rows: int) -> Array:
            return jnp.asarray(self.param(f"embeddings.{name}_embeddings.weight", INIT, (rows, shape.embedding_width)))

        x = table("word", shape.words)[ids] + table("position", shape.positions)[shape.first_position :][:size]
        if shape.types:
            x += table("token_type", shape.types)[jnp.minimum(types, shape.types - 1)]
        x = LayerNorm(shape.epsilon, name="embeddings.LayerNorm")(x).astype(self.dtype)
        x = Dropout(shape.dropout, name="embeddings.dropout")(x, keys)
        if shape.embedding_width != shape.width:
            x = Dense(shape.width, name="embeddings_project")(x)
        bias = jnp.where(jnp.arange(size) < lengths[:, None], 0, EXCLUDED)[:, None, None]
        for layer in range(shape.layers):
            x = (nn.remat(_Layer) if self.rematerialise else _Layer)(shape, name=f"encoder.layer.{layer}")(
                x, bias, keys
            )
        return x
