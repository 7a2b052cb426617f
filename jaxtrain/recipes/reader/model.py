"""The reader: a BERT-like encoder with four heads, which score a span's start, its end, the pair and the passage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.attention import EXCLUDED
from jaxtrain.nn.backbones.bert import INIT, Bert, Dense
from jaxtrain.nn.layers import exact_products
from jaxtrain.recipes.reader.pretrained import parse_architecture
from jaxtrain.trees import Variables


@dataclass(frozen=True)
class ModelSettings:
    """The keys of the config's `model` section that the network reads, and the precision."""

    architecture: str  # JSON. It is empty until the config has been resolved.
    dropout: bool
    rematerialise: bool
    precision: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(cls, config.model, precision=config.precision)


class Scores(NamedTuple):
    """Float32 logits for B passages of up to L tokens. Whatever is not a span of the passage is `EXCLUDED`."""

    start: Array  # (B, L)
    end: Array  # (B, L)
    joint: Array  # (B, L, L), indexed by start and then by end.
    select: Array  # (B,): the logit of the passage itself.

    def span_sums(self) -> Array:
        """Returns each span's four scores added up (B, L, L): its log-probability plus a constant of the question."""
        return self.start[..., None] + self.end[:, None] + self.joint + self.select[:, None, None]


def score_passages(module: nn.Module, hidden: Array, passage_lengths: Array) -> Scores:
    """Applies the four heads to the encoder's output (B, 1 + L, C), whose first token is [CLS].

    The heads' parameters are created directly in `module`, where R2-D2's checkpoints have them.
    """
    hidden = hidden.astype(jnp.float32)
    width = hidden.shape[-1]
    tokens = hidden[:, 1:]
    positions = jnp.arange(tokens.shape[1])
    with exact_products():
        start, end = jnp.unstack(tokens @ module.param("startEndProjection.kernel", INIT, (width, 2)), axis=-1)
        select = (hidden[:, 0] @ module.param("selectedProjection.kernel", INIT, (width, 1)))[:, 0]
        joint = Dense(width, name="jointStartProjection")(tokens) @ tokens.swapaxes(1, 2)

    in_passage = positions < passage_lengths[:, None]
    is_span = in_passage[:, None] & (positions[:, None] <= positions)
    has_passage = passage_lengths > 0
    return Scores(
        start=jnp.where(in_passage, start, EXCLUDED),
        end=jnp.where(in_passage, end, EXCLUDED),
        joint=jnp.where(is_span, joint, EXCLUDED),
        select=jnp.where(has_passage, select, EXCLUDED),
    )


class Reader(nn.Module):
    settings: ModelSettings

    @nn.compact
    def __call__(self, rows: Mapping[str, Array], keys: Array | None = None) -> Scores:
        """Scores a batch of `row_arrays`. Passing `keys` (B,) turns dropout on."""
        settings = self.settings
        architecture = parse_architecture(settings.architecture)
        if not settings.dropout:
            architecture = architecture._replace(dropout=0, attention_dropout=0)
        encoder = Bert(architecture, compute_dtype(settings.precision), settings.rematerialise, name="transformer")
        hidden = encoder(rows["ids"], rows["types"], rows["length"], keys)
        return score_passages(self, hidden, rows["passage_length"])


def random_variables(settings: ModelSettings, key: Array) -> Variables:
    tokens = jnp.zeros((1, 4), int)
    lengths = jnp.ones(1, int)
    rows = {"ids": tokens, "types": tokens, "length": lengths, "passage_length": lengths}
    return dict(Reader(settings).init(key, rows))
