"""A window that follows the objects (`test.max_zoom`), so that the network sees them large and at a steady scale.

It has the frame's shape, and is enlarged to the frame's size. Its coordinates are shares of the frame's sides.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxtrain.recipes.vos.family import FramePrompts, VideoTracker
from jaxtrain.recipes.vos.sizes import resize_nearest

_CONTEXT = 1.2  # The window is at least this many times as large as the box around the objects,
_MARGIN = 0.05  # and then larger by this share of the frame, to leave them room to move.
# The window shrinks slowly, because a mask that has lost a part must be able to win it back.
_FASTEST_SHRINKING = 0.95
_WIDENING_WHEN_LOST = 1.3


class Window(NamedTuple):
    corner: Array  # Top and left.
    side: Array


def _bounds(present: Array) -> Array:
    """Returns where the true values of (N,) start and end, as shares of N."""
    return jnp.stack([present.argmax(), len(present) - present[::-1].argmax()]) / len(present)


@jax.jit
def next_window(labels: ArrayLike, object_count: ArrayLike, last_side: ArrayLike, max_zoom: float) -> Window:
    """Returns the window around labels (H, W). While an object is missing, it widens to the whole frame."""
    labels = jnp.asarray(labels)
    foreground = labels > 0
    starts, ends = jnp.stack([_bounds(foreground.any(1)), _bounds(foreground.any(0))], axis=1)
    seen = jnp.zeros(256, bool).at[labels].set(True)[1:].sum()
    least_side = last_side * jnp.where(seen < object_count, _WIDENING_WHEN_LOST, _FASTEST_SHRINKING)
    side = jnp.maximum(_CONTEXT * (ends - starts).max() + _MARGIN, least_side).clip(1 / max_zoom, 1)
    return Window(((starts + ends - side) / 2).clip(0, 1 - side), side)


def _positions_in_frame(window: Window, axis: int, length: int) -> Array:
    """Returns the centres (length,) of the window's pixels, in pixels from the frame's edge."""
    return window.corner[axis] * length + (jnp.arange(length) + 0.5) * window.side


@jax.jit
def crop_frame(frame: ArrayLike, window: Window) -> Array:
    """Enlarges the window of a frame (H, W, 3) bilinearly, to float32 (H, W, 3)."""
    frame = jnp.asarray(frame)
    for axis in (0, 1):
        before, share = jnp.divmod(_positions_in_frame(window, axis, frame.shape[axis]) - 0.5, 1)
        low, high = (frame.take((before.astype(int) + step).clip(0), axis, mode="clip") for step in (0, 1))
        share = share.reshape(-1, *[1] * (2 - axis))
        frame = (1 - share) * low + share * high
    return frame


@jax.jit
def crop_labels(labels: ArrayLike, window: Window) -> Array:
    """Enlarges the window of labels (H, W) to (H, W)."""
    labels = jnp.asarray(labels)
    for axis in (0, 1):
        labels = labels.take(_positions_in_frame(window, axis, labels.shape[axis]).astype(int), axis, mode="clip")
    return labels


@jax.jit
def paste(cropped: ArrayLike, window: Window, outside: ArrayLike = 0) -> Array:
    """Undoes `crop_labels` for (..., H, W), and fills the rest of the frame with `outside`."""
    cropped = jnp.asarray(cropped)
    indices = [
        jnp.floor((jnp.arange(length) + 0.5 - start * length) / window.side).astype(int)
        for start, length in zip(window.corner, cropped.shape[-2:], strict=True)
    ]
    rows, columns = ((x >= 0) & (x < len(x)) for x in indices)
    pasted = cropped.take(indices[0], -2, mode="clip").take(indices[1], -1, mode="clip")
    return jnp.where(rows[:, None] & columns, pasted, jnp.asarray(outside, cropped.dtype))


class ZoomingTracker:
    """A `VideoTracker` that shows another one only the window."""

    def __init__(self, tracker: VideoTracker, max_zoom: float):
        self._tracker, self._max_zoom = tracker, max_zoom
        self._window = Window(jnp.zeros(2), jnp.float32(0))
        self._labels = np.zeros((1, 1), np.uint8)
        self._object_count = 0

    def track(self, frame: np.ndarray, prompts: FramePrompts | None) -> np.ndarray:
        if prompts is None:
            self._window = next_window(self._labels, self._object_count, self._window.side, self._max_zoom)
        else:
            self._object_count = prompts.object_count
            earlier = resize_nearest(self._labels, (frame.shape[0], frame.shape[1]))
            # Only the extent counts here, so the two are taken as one object.
            both = ((earlier > 0) | (prompts.mask > 0)).astype(np.uint8)
            self._window = next_window(both, 1, self._window.side, self._max_zoom)
            prompts = prompts._replace(mask=np.asarray(crop_labels(prompts.mask, self._window)))
        labels = self._tracker.track(np.asarray(crop_frame(frame, self._window)), prompts)
        self._labels = np.asarray(paste(labels, self._window))
        return self._labels

    def probabilities(self) -> Array | None:
        if (cropped := self._tracker.probabilities()) is None:
            return None
        return paste(cropped, self._window, outside=(jnp.arange(len(cropped)) == 0)[:, None, None])
