"""SimOTA (Ge et al., 2021): which anchors learn which box, with static shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.recipes.detect.boxes import Anchors, decoded, iou
from jaxtrain.recipes.detect.model import Outputs

_RADIUS, _MOST_ANCHORS = 2.5, 10  # Round a box's centre, in strides; for one box.
_IOU_WEIGHT, _OFF_CENTRE_COST, _LOWEST_LOG = 3, 1e5, -100


class Assignment(NamedTuple):
    box: Array  # (B, M): the index of the anchor's box, or -1.
    iou: Array  # (B, M): of its prediction with that box, or 0.


def assign(outputs: Outputs, anchors: Anchors, boxes: Array, labels: Array) -> Assignment:
    """boxes: (B, G, 4); labels: (B, G), -1 for padding. One image at a time, since each takes several (G, M) arrays."""
    return lax.map(lambda image: _of_image(anchors, *image), lax.stop_gradient((outputs, boxes, labels)))


def _of_image(anchors: Anchors, outputs: Outputs, boxes: Array, labels: Array) -> Assignment:
    valid, (x, y), (x1, y1, x2, y2) = labels[:, None] >= 0, anchors.points.T, boxes.T[..., None]
    inside = (x > x1) & (x < x2) & (y > y1) & (y < y2)
    central = jnp.maximum(abs(x - (x1 + x2) / 2), abs(y - (y1 + y2) / 2)) < _RADIUS * anchors.strides[:, 0]
    eligible = valid & (valid & (inside | central)).any(0)

    overlaps = jnp.where(eligible, iou(boxes[:, None], decoded(outputs.offsets, anchors)), 0)
    costs = _class_costs(outputs, labels) - _IOU_WEIGHT * jnp.log(overlaps + 1e-8)
    costs = jnp.where(eligible, costs + _OFF_CENTRE_COST * ~(inside & central), jnp.inf)

    counts = jnp.maximum(lax.top_k(overlaps, _MOST_ANCHORS)[0].sum(1).astype(jnp.int32), 1)
    gains, cheapest = lax.top_k(-costs, _MOST_ANCHORS)
    picked = (jnp.arange(_MOST_ANCHORS) < counts[:, None]) & jnp.isfinite(gains)
    nobody = jnp.zeros(len(x), jnp.int32)
    pickers, picker = (nobody.at[cheapest].add(picked * value) for value in (1, jnp.arange(len(boxes))[:, None]))
    # A contested anchor goes to the cheapest of all boxes, even one that did not pick it.
    box = jnp.where(pickers > 1, costs.argmin(0), picker)
    return Assignment(jnp.where(pickers > 0, box, -1), jnp.take_along_axis(overlaps, box[None], 0)[0] * (pickers > 0))


def _class_costs(outputs: Outputs, labels: Array) -> Array:
    """(G, M): the cross-entropy of the scores with each box's one-hot label, without an array (G, M, K)."""
    log_scores = (jax.nn.log_sigmoid(outputs.objectness) + jax.nn.log_sigmoid(outputs.classes)).T / 2
    present, absent = (jnp.maximum(x, _LOWEST_LOG) for x in (log_scores, jnp.log(-jnp.expm1(log_scores))))
    return (absent - present)[labels] - absent.sum(0)
