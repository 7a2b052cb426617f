"""SAM 2.1's operations on one frame. They keep no state: `tracking.py` decides their order and holds the memory."""

from collections.abc import Sequence

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from jaxtrain.recipes.vos.sam2 import inference
from jaxtrain.recipes.vos.sam2.inference import Frame, Segmentation
from jaxtrain.recipes.vos.sam2.memory import Remembered
from jaxtrain.recipes.vos.sam2.model import GIVEN_LOGIT, Memory, Sam2
from jaxtrain.recipes.vos.sam2.prompt_encoder import NO_POINT
from jaxtrain.recipes.vos.sizes import Size, resize_smoothly
from jaxtrain.trees import Variables

_POINT_SLOTS = 8  # Points are padded to a multiple of this, so that few sizes compile.
_LARGEST_HOLE = 8  # In cells of the logits.
_DENSE_PROMPT_LIMIT = 32.0


class Segmenter:
    """Each result is for one object, and its arrays have a first axis of 1.

    `extras` switches on the original's interactive refinements: hard masks in the entries of prompted frames, a
    fallback for unstable masks, and hole filling.
    """

    def __init__(self, model: Sam2, variables: Variables, image_size: int, extras: bool):
        self._model = model
        self._variables = variables
        self._image_size = image_size
        self._extras = extras
        self._no_mask = inference.dense_prompt(model, variables, None)

    def encode(self, frame: np.ndarray) -> Frame:
        """Takes an RGB uint8 frame (H, W, 3) of any size."""
        image = Image.fromarray(frame).resize((self._image_size,) * 2, Image.Resampling.BICUBIC)
        return inference.encode(self._model, self._variables, np.asarray(image))

    def propagate(self, frame: Frame, memories: Sequence[Memory]) -> list[tuple[Array, Segmentation]]:
        """Finds a batch of objects from their memories. Returns each one's conditioned map and its segmentation."""
        maps = inference.read_memory(self._model, self._variables, frame.prepared, memories)
        batch = maps, self._segment(frame, maps + self._no_mask, np.zeros((len(maps), 0, 3)), ambiguous=True)
        return [batch] if len(maps) == 1 else [_row(batch, index) for index in range(len(maps))]

    def from_mask(self, frame: Frame, mask: np.ndarray) -> Segmentation:
        """Takes a boolean mask (H, W). It reads no memory, and the decoder only supplies its pointer."""
        side = self._image_size
        resized = (resize_smoothly(mask, (side, side)) >= 0.5).astype(np.float32)
        dense = inference.dense_prompt_of_mask(self._model, self._variables, resized[None])
        decoded = self._segment(frame, frame.features.top + dense, np.zeros((1, 0, 3)), ambiguous=False)
        logits = resize_smoothly(GIVEN_LOGIT * (2 * resized - 1), (side // 4, side // 4))
        score = jnp.full(1, GIVEN_LOGIT if resized.any() else -GIVEN_LOGIT, jnp.float32)
        pointer = self._model.bind(self._variables).pointer_if_present(decoded.pointer, score)
        return Segmentation(jnp.asarray(logits[None]), score, jnp.ones(1), pointer)

    def from_points(
        self, frame: Frame, points: np.ndarray, frame_size: Size, conditioned: Array | None, earlier: Array | None
    ) -> Segmentation:
        """Takes points (P, 3) in the frame's own pixels.

        A correction also gets the object's `conditioned` map, and its `earlier` logits on this frame.
        """
        height, width = frame_size
        points = points * [self._image_size / width, self._image_size / height, 1]
        image = frame.without_memory if conditioned is None else conditioned
        dense = self._no_mask
        if earlier is not None:
            clipped = self.without_holes(earlier).clip(-_DENSE_PROMPT_LIMIT, _DENSE_PROMPT_LIMIT)
            dense = inference.dense_prompt(self._model, self._variables, clipped)
        return self._segment(frame, image + dense, points[None], ambiguous=len(points) <= 1)

    def remember(self, frame: Frame, segmentation: Segmentation, is_prompted: bool) -> Remembered:
        logits = self.without_holes(segmentation.logits) if is_prompted else segmentation.logits
        hard = is_prompted and self._extras
        entry = inference.remember(self._model, self._variables, frame.projected, logits, segmentation.score, hard)
        return Remembered(entry, segmentation.pointer, segmentation.score)

    def without_holes(self, logits: Array) -> np.ndarray:
        return fill_holes(np.asarray(logits)[0])[None] if self._extras else np.asarray(logits)

    def _segment(self, frame: Frame, image: Array, points: np.ndarray, ambiguous: bool) -> Segmentation:
        padding = -points.shape[1] % _POINT_SLOTS if points.size else _POINT_SLOTS
        points = np.pad(points.astype(np.float32), ((0, 0), (0, padding), (0, 0)), constant_values=NO_POINT)
        flags = np.full(len(points), ambiguous)
        return inference.segment(self._model, self._variables, frame.features, image, points, flags, self._extras)


def fill_holes(logits: np.ndarray) -> np.ndarray:
    """Sets small 8-connected regions of background in the logits (h, w) to a weak foreground."""
    is_background = logits <= 0
    _, regions, statistics, _ = cv2.connectedComponentsWithStats(is_background.view(np.uint8), connectivity=8)
    areas = np.take(statistics[:, cv2.CC_STAT_AREA], regions.astype(np.intp))
    return np.where(is_background & (areas <= _LARGEST_HOLE), np.float32(0.1), logits)


@jax.jit
def _row(batch: tuple[Array, Segmentation], index: int) -> tuple[Array, Segmentation]:
    return jax.tree.map(lambda array: array[index][None], batch)
