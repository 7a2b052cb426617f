"""A loss term on the logits of video object segmentation. It is logged as `train/loss_flicker`.

jaxtrain --config=vos --config.extend=own_loss.py:extend
"""

from collections.abc import Mapping

import jax
from jax import Array
from ml_collections import ConfigDict

import jaxtrain


def flicker(outputs: Mapping[str, Array], batch: jaxtrain.Batch) -> Array:
    """Penalises a change of the prediction from one frame to the next where the truth stays the same."""
    probabilities, labels = jax.nn.softmax(outputs["logits"], axis=2), batch["labels"]
    change = ((probabilities[:, 1:] - probabilities[:, :-1]) ** 2).sum(2)
    return (change * (labels[:, 1:] == labels[:, :-1])).mean()


def extend(task: jaxtrain.Task, config: ConfigDict) -> jaxtrain.Task:
    return jaxtrain.add_loss_term(task, "flicker", flicker, weight=0.5)
