"""Finding a frame's objects by clicking on a grid of points, as SAM's automatic mask generator does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.recipes.vos.family import Proposal
from jaxtrain.recipes.vos.points import POSITIVE
from jaxtrain.recipes.vos.sam2.inference import Frame
from jaxtrain.recipes.vos.sam2.model import Sam2
from jaxtrain.recipes.vos.sam2.segmenter import Segmenter
from jaxtrain.trees import Variables

_CLICKS_PER_SIDE = 16
_CLICKS_PER_BATCH = 4
# These are far below the original's limits, which a whole person rarely meets when a click could also mean their shirt.
_LEAST_IOU = 0.4
_LEAST_STABILITY = 0.5


@partial(jax.jit, static_argnums=0)
def _click(model: Sam2, variables: Variables, frame: Frame, points: Array) -> tuple[Array, Array]:
    """Returns the three readings of each click (O, 1, 3): logits (3 * O, h, w) and their predicted IoUs."""
    net = model.bind(variables)
    decoded = net.decode((frame.without_memory + net.dense_prompt(None)).repeat(len(points), axis=0), points)
    ious = jnp.where(decoded.score[:, None] > 0, decoded.ious[:, 1:], 0)
    return jax.lax.collapse(net.masks(decoded, frame.features)[:, 1:], 0, 2), ious.ravel()


def propose_objects(model: Sam2, image_size: int, variables: Variables, pixels: np.ndarray) -> list[Proposal]:
    frame = Segmenter(model, variables, image_size, extras=False).encode(pixels)
    positions = (np.arange(_CLICKS_PER_SIDE) + 0.5) * image_size / _CLICKS_PER_SIDE
    clicks = np.array([(x, y, POSITIVE) for y in positions for x in positions], np.float32)
    proposals = []
    for batch in clicks.reshape(-1, _CLICKS_PER_BATCH, 1, 3):
        for logits, iou in zip(*jax.device_get(_click(model, variables, frame, batch)), strict=True):
            proposals.append(Proposal(logits, float(iou)))
    return [x for x in proposals if x.quality >= _LEAST_IOU and x.stability >= _LEAST_STABILITY]
