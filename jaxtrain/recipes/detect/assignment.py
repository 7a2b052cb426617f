"""SimOTA label assignment (Ge et al., 2021), with static shapes.

B is the batch size, M the number of anchors, G that of ground-truth boxes and K that of classes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.recipes.detect.boxes import Anchors, decode_boxes, iou
from jaxtrain.recipes.detect.model import Outputs

_CENTRE_RADIUS = 2.5  # In strides.
_MAX_ANCHORS_PER_BOX = 10
_IOU_COST_WEIGHT = 3
_OFF_CENTRE_COST = 1e5
_MIN_LOG_PROBABILITY = -100  # PyTorch's binary cross-entropy clamps its logarithms here.


class Assignment(NamedTuple):
    box_index: Array  # (B, M): the ground-truth box of each anchor, or -1 for background.
    iou: Array  # (B, M): the IoU of the anchor's prediction with that box, or 0 for background.


def assign_anchors(outputs: Outputs, anchors: Anchors, boxes: Array, labels: Array) -> Assignment:
    """Assigns anchors to the ground-truth boxes (B, G, 4), whose labels (B, G) are -1 for padding."""
    images = lax.stop_gradient((outputs, boxes, labels))
    # Each image needs several (G, M) arrays, so `vmap` would take far more memory than a loop.
    return lax.map(lambda image: _assign_in_image(anchors, *image), images)


def _assign_in_image(anchors: Anchors, outputs: Outputs, boxes: Array, labels: Array) -> Assignment:
    is_valid = labels[:, None] >= 0
    in_box, in_centre = _anchors_in_boxes(anchors, boxes)
    is_candidate = (is_valid & (in_box | in_centre)).any(0)
    is_eligible = is_valid & is_candidate

    ious = jnp.where(is_eligible, iou(boxes[:, None], decode_boxes(outputs.offsets, anchors)), 0)
    costs = _class_costs(outputs, labels) - _IOU_COST_WEIGHT * jnp.log(ious + 1e-8)
    costs = jnp.where(is_eligible, costs + _OFF_CENTRE_COST * ~(in_box & in_centre), jnp.inf)

    claim_counts, claimant = _claim_dynamic_k(costs, ious)
    # As in the original, a contested anchor goes to the cheapest of all boxes, even one that did not claim it.
    box_index = jnp.where(claim_counts > 1, costs.argmin(0), claimant)
    is_positive = claim_counts > 0
    matched_ious = jnp.take_along_axis(ious, box_index[None], 0)[0]
    return Assignment(jnp.where(is_positive, box_index, -1), matched_ious * is_positive)


def _anchors_in_boxes(anchors: Anchors, boxes: Array) -> tuple[Array, Array]:
    """Returns two masks (G, M): whether an anchor lies inside a box, and whether it lies near the box's centre."""
    x, y = anchors.points.T
    x1, y1, x2, y2 = boxes.T[..., None]
    in_box = (x > x1) & (x < x2) & (y > y1) & (y < y2)
    centre_distances = jnp.maximum(abs(x - (x1 + x2) / 2), abs(y - (y1 + y2) / 2))
    return in_box, centre_distances < _CENTRE_RADIUS * anchors.strides[:, 0]


def _class_costs(outputs: Outputs, labels: Array) -> Array:
    """Returns the binary cross-entropy (G, M) of each anchor's scores with each box's one-hot label.

    It starts from the cost of an all-zero label and corrects one class, which avoids a (G, M, K) array.
    """
    log_scores = (jax.nn.log_sigmoid(outputs.objectness) + jax.nn.log_sigmoid(outputs.classes)).T / 2
    log_complements = jnp.log(-jnp.expm1(log_scores))
    log_present = jnp.maximum(log_scores, _MIN_LOG_PROBABILITY)
    log_absent = jnp.maximum(log_complements, _MIN_LOG_PROBABILITY)
    return (log_absent - log_present)[labels] - log_absent.sum(0)


def _claim_dynamic_k(costs: Array, ious: Array) -> tuple[Array, Array]:
    """Lets each box claim its k cheapest anchors, where k is the sum of its best IoUs. Both arguments are (G, M).

    Returns how many boxes claim each anchor (M,), and which box it is (M,) wherever exactly one does.
    """
    box_count, anchor_count = costs.shape
    best_ious, _ = lax.top_k(ious, _MAX_ANCHORS_PER_BOX)
    k = jnp.maximum(best_ious.sum(1).astype(jnp.int32), 1)
    negated_costs, cheapest = lax.top_k(-costs, _MAX_ANCHORS_PER_BOX)
    is_claimed = (jnp.arange(_MAX_ANCHORS_PER_BOX) < k[:, None]) & jnp.isfinite(negated_costs)
    zeros = jnp.zeros(anchor_count, jnp.int32)
    claim_counts = zeros.at[cheapest].add(is_claimed.astype(jnp.int32))
    claimant = zeros.at[cheapest].add(is_claimed * jnp.arange(box_count)[:, None])
    return claim_counts, claimant
