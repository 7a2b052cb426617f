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
# These keys of DistilBERT's config.json have other names in BERT's.
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
# These substitutions, in order, turn the tensor names of old BERT checkpoints and of DistilBERT into BERT's.
_TENSOR_RENAMES = {
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.layer": "encoder.layer",
    "q_lin": "self.query",
    "k_lin": "self.key",
    "v_lin": "self.value",
    "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "output_layer_norm": "output.LayerNorm",
    r"ffn\.lin1": "intermediate.dense",
    r"ffn\.lin2": "output.dense",
}


class Architecture(NamedTuple):
    """The hyperparameters of an encoder."""

    words: int  # The size of the vocabulary.
    layers: int
    width: int
    heads: int
    inner_width: int  # The hidden width of the feed-forward layers.
    embedding_width: int  # ELECTRA's embeddings may be narrower than its layers.
    positions: int = 512
    first_position: int = 0  # RoBERTa's positions start after the id of its padding token.
    types: int = 2  # The number of token types (segments). DistilBERT has none.
    epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1

    @classmethod
    def from_hub_config(cls, hub_config: Mapping[str, Any]) -> Self:
        """Returns the architecture that the contents of a Hugging Face config.json describe."""
        config = {_DISTILBERT_KEYS.get(key, key): value for key, value in hub_config.items()}
        family = config["model_type"]
        require_choice("model_type", family, FAMILIES)
        require_choice("hidden_act", config.get("hidden_act", "gelu"), ["gelu"])
        require_choice("position_embedding_type", config.get("position_embedding_type", "absolute"), ["absolute"])
        return cls(
            words=config["vocab_size"],
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            heads=config["num_attention_heads"],
            inner_width=config["intermediate_size"],
            embedding_width=config.get("embedding_size", config["hidden_size"]),
            positions=config["max_position_embeddings"],
            first_position=config.get("pad_token_id", 1) + 1 if "roberta" in family else 0,
            types=0 if family == "distilbert" else config.get("type_vocab_size", 2),
            epsilon=config.get("layer_norm_eps", 1e-12),
            dropout=config.get("hidden_dropout_prob", 0.1),
            attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        )


def bert_name(name: str) -> str:
    """Returns BERT's name for a tensor in a checkpoint of any of the `FAMILIES`."""
    name = re.sub(rf"^({'|'.join(FAMILIES)})\.", "", name)
    for pattern, replacement in _TENSOR_RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class _Layer(nn.Module):
    """A post-norm Transformer layer."""

    shape: Architecture

    @nn.compact
    def __call__(self, x: Array, padding_bias: Array, keys: Array | None) -> Array:
        shape = self.shape

        def project_add_and_norm(name: str, residual: Array, hidden: Array) -> Array:
            update = Dense(shape.width, name=f"{name}.dense")(hidden)
            update = Dropout(shape.dropout, name=f"{name}.dropout")(update, keys)
            return LayerNorm(shape.epsilon, name=f"{name}.LayerNorm")(residual + update)

        query = Dense(shape.width, name="attention.self.query")(x)
        key = Dense(shape.width, name="attention.self.key")(x)
        value = Dense(shape.width, name="attention.self.value")(x)
        attention_dropout = partial(Dropout(shape.attention_dropout, name="attention.dropout"), keys=keys)
        attended = global_attention(query, key, value, shape.heads, padding_bias, attention_dropout)
        x = project_add_and_norm("attention.output", x, attended)
        hidden = gelu(Dense(shape.inner_width, name="intermediate.dense")(x))
        return project_add_and_norm("output", x, hidden)


class Bert(nn.Module):
    """The embeddings and the Transformer layers, without a pooler or a head."""

    shape: Architecture
    dtype: DTypeLike = jnp.float32
    rematerialise: bool = False  # Whether the backward pass recomputes each layer (gradient checkpointing).

    @nn.compact
    def __call__(self, ids: Array, types: Array, lengths: Array, keys: Array | None = None) -> Array:
        """Returns the last hidden states (B, S, width), from token ids and types (B, S) and unpadded lengths (B,).

        Dropout is applied only with random `keys` (B,).
        """
        shape = self.shape
        sequence_length = ids.shape[1]

        def embedding_table(name: str, rows: int) -> Array:
            return jnp.asarray(self.param(f"embeddings.{name}_embeddings.weight", INIT, (rows, shape.embedding_width)))

        x = embedding_table("word", shape.words)[ids]
        x += embedding_table("position", shape.positions)[shape.first_position :][:sequence_length]
        if shape.types:
            x += embedding_table("token_type", shape.types)[jnp.minimum(types, shape.types - 1)]
        x = LayerNorm(shape.epsilon, name="embeddings.LayerNorm")(x).astype(self.dtype)
        x = Dropout(shape.dropout, name="embeddings.dropout")(x, keys)
        if shape.embedding_width != shape.width:
            x = Dense(shape.width, name="embeddings_project")(x)

        padding_bias = jnp.where(jnp.arange(sequence_length) < lengths[:, None], 0, EXCLUDED)[:, None, None]
        for index in range(shape.layers):
            layer_class = nn.remat(_Layer) if self.rematerialise else _Layer
            x = layer_class(shape, name=f"encoder.layer.{index}")(x, padding_bias, keys)
        return x
