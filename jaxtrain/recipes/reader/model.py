"""The encoder, and its four scores of a passage."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.attention import EXCLUDED
from jaxtrain.nn.backbones.bert import INIT, Bert, Dense
from jaxtrain.recipes.reader.pretrained import architecture
from jaxtrain.trees import Variables


class Scores(NamedTuple):
    """Float32, for passages of up to L tokens. What is not a span of the passage is `EXCLUDED`."""

    start: Array  # (B, L).
    end: Array  # (B, L).
    joint: Array  # (B, L, L), by start and end.
    select: Array  # (B,).

    def of_spans(self) -> Array:
        """(B, L, L): their sums, which differ from the spans' log-probabilities by one number for each question."""
        return self.start[..., None] + self.end[:, None] + self.joint + self.select[:, None, None]


def passage_scores(module: nn.Module, hidden: Array, lengths: Array) -> Scores:
    """From the encoder's (B, 1 + L, C) and the passages' lengths. The parameters become the calling module's."""
    hidden, width = hidden.astype(jnp.float32), hidden.shape[-1]
    tokens, places = hidden[:, 1:], jnp.arange(hidden.shape[1] - 1)
    start, end = jnp.unstack(tokens @ module.param("startEndProjection.kernel", INIT, (width, 2)), axis=-1)
    select = (hidden[:, 0] @ module.param("selectedProjection.kernel", INIT, (width, 1)))[:, 0]
    joint = Dense(width, name="jointStartProjection")(tokens) @ tokens.swapaxes(1, 2)
    inside = places < lengths[:, None]
    allowed = inside, inside, inside[:, None] & (places[:, None] <= places), lengths > 0
    return Scores(*(jnp.where(mask, x, EXCLUDED) for mask, x in zip(allowed, (start, end, joint, select), strict=True)))


class Reader(nn.Module):
    config: Any

    @nn.compact
    def __call__(self, rows: Mapping[str, Array], keys: Array | None = None) -> Scores:
        model = self.config.model
        encoder = Bert(
            architecture(model), compute_dtype(self.config.precision), model.rematerialise, name="transformer"
        )
        return passage_scores(self, encoder(rows["ids"], rows["types"], rows["length"], keys), rows["passage_length"])


def random_variables(config: ConfigDict, key: Array) -> Variables:
    rows = dict.fromkeys(("ids", "types"), jnp.zeros((1, 4), int)) | dict.fromkeys(
        ("length", "passage_length"), jnp.ones(1, int)
    )
    return dict(Reader(config).init(key, rows))
