"""Tracking as two pure functions for export, with one mask on the first frame and up to `model.max_objects` objects."""

from collections.abc import Callable
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.data.masks import VOID
from jaxtrain.engine.task import Program, uint8_spec
from jaxtrain.recipes.vos.aot import inference, zoom
from jaxtrain.recipes.vos.aot.inference import View
from jaxtrain.recipes.vos.aot.memory import Entry, Memory
from jaxtrain.recipes.vos.aot.model import Segmenter
from jaxtrain.recipes.vos.aot.tracking import DEFAULT_MEMORY_FRAMES, NEVER, TrackingSettings
from jaxtrain.trees import Variables

# The state consists of plain dicts, lists and tuples, which a process without jaxtrain can rebuild:
#   objects: the number of objects.
#   time: the index of the latest frame.
#   long: the long-term memory, as [view][block] -> (key, value).
#   short: the entries of the last `test.short_term_skip` frames, oldest first, as [frame][view][block] -> (key, value).
#   window: with `test.max_zoom`, the corner and the side of the window on the next frame.
State = dict[str, Any]
_ONLY_GROUP = 0


def programs(
    model: Segmenter, test: TrackingSettings, size: tuple[int, ...], variables: Variables
) -> dict[str, Program]:
    """Returns `start(frame, mask) -> state` and `step(state, frame) -> state, labels`, for frames of that size."""
    model = model.clone(fused_attention=False)  # cuDNN's kernel cannot be exported.
    views = test.views(size, model.aligned)
    slots = _long_term_slots(test)

    def start(frame: Array, mask: Array) -> State:
        entries = []
        for view in views:
            features = inference.encode(model, variables, _network_input(frame, view))
            labels = inference.in_view(mask, view)
            entries.append(inference.make_reference_entries(model, variables, features.top, labels, _ONLY_GROUP))
        return {
            "objects": mask.max().astype(jnp.int32),
            "time": jnp.int32(0),
            "long": _as_tuples([inference.long_term_memory(view_entries, slots) for view_entries in entries]),
            "short": [_as_tuples(entries)] * test.short_term_skip,
        }

    def step(state: State, frame: Array) -> tuple[State, Array]:
        time = state["time"] + 1
        object_count = state["objects"]
        filled_slots = jnp.minimum(1 + state["time"] // test.memory_gap, slots)
        logits_by_view, entries = [], []
        for view, long_term, short_term in zip(views, state["long"], state["short"][0], strict=True):
            memories = [
                Memory(Entry(*long), filled_slots, Entry(*short))
                for long, short in zip(long_term, short_term, strict=True)
            ]
            features = inference.encode(model, variables, _network_input(frame, view))
            logits, kept = inference.propagate(model, variables, features, memories, test.background_bias)
            logits_by_view.append([logits])
            labels = inference.predict_labels(model, (view,), size, [[logits]], object_count)
            memory_labels = inference.in_view(labels, view)
            if test.use_prev_prob:
                memory_labels = inference.memory_probabilities(model, view, size, [logits], object_count)
            entries.append(
                _as_tuples(inference.make_propagated_entries(model, variables, kept, memory_labels, _ONLY_GROUP))
            )

        state = state | {"time": time, "short": [*state["short"][1:], entries]}
        if slots > 1:
            slot = _slot_to_write(time, test.memory_gap, slots)
            state["long"] = jax.tree.map(lambda old, new: old.at[:, slot].set(new, mode="drop"), state["long"], entries)
        if len(views) > 1:
            labels = inference.predict_labels(model, tuple(views), size, logits_by_view, object_count)
        return state, labels

    first, later = _with_zoom(start, step, test.max_zoom) if test.max_zoom > 1 else (start, step)

    def start_from_any_mask(frame: Array, mask: Array) -> State:
        # As in mask files, 255 is the object if there is no other, and otherwise void, which is taken as background.
        white_is_object = ((mask == 0) | (mask == VOID)).all()
        return first(frame, jnp.where(mask == VOID, white_is_object, mask))

    frame_shape = uint8_spec(*size, 3)
    mask_shape = uint8_spec(*size)
    state_shape = jax.eval_shape(start_from_any_mask, frame_shape, mask_shape)
    return {
        "start": Program(start_from_any_mask, (frame_shape, mask_shape)),
        "step": Program(later, (state_shape, frame_shape)),
    }


def _with_zoom(start: Callable, step: Callable, max_zoom: float) -> tuple[Callable, Callable]:
    """Does for the two functions what `ZoomingTracker` does for a tracker."""

    def with_next_window(state: State, labels: Array, window: zoom.Window) -> State:
        return state | {"window": tuple(zoom.next_window(labels, state["objects"], window.side, max_zoom))}

    def zoomed_start(frame: Array, mask: Array) -> State:
        window = zoom.next_window(mask, 0, 0.0, max_zoom)
        return with_next_window(start(zoom.crop_frame(frame, window), zoom.crop_labels(mask, window)), mask, window)

    def zoomed_step(state: State, frame: Array) -> tuple[State, Array]:
        window = zoom.Window(*state["window"])
        state, cropped = step(state, zoom.crop_frame(frame, window))
        labels = zoom.paste(cropped, window)
        return with_next_window(state, labels, window), labels

    return zoomed_start, zoomed_step


def _long_term_slots(test: TrackingSettings) -> int:
    """Returns the size of the long-term memory, which cannot grow in an exported program."""
    if test.memory_gap >= NEVER:
        return 1
    return test.memory_frames if test.memory_frames > 0 else DEFAULT_MEMORY_FRAMES


def _slot_to_write(time: Array, memory_gap: int, slots: int) -> Array:
    """Returns the long-term slot for a frame or, if it is not stored, an index past the end, whose write is dropped.

    Slot 0 keeps the reference frame, and the others are a ring buffer.
    """
    is_stored = time % memory_gap == 0
    return jnp.where(is_stored, 1 + (time // memory_gap - 1) % (slots - 1), slots)


def _as_tuples(entries: Any) -> Any:
    return jax.tree.map(tuple, entries, is_leaf=lambda node: isinstance(node, Entry))


def _cubic_resize_matrix(source: int, target: int) -> np.ndarray:
    """Returns OpenCV's cubic interpolation along one axis as a matrix (target, source), by resizing an identity."""
    return cv2.resize(np.eye(source, dtype=np.float32), (source, target), interpolation=cv2.INTER_CUBIC)


def _network_input(frame: Array, view: View) -> Array:
    """Resizes and mirrors a frame (H, W, 3) for a view, as the tracker does with OpenCV."""
    rows = _cubic_resize_matrix(frame.shape[0], view.size[0])
    columns = _cubic_resize_matrix(frame.shape[1], view.size[1])
    if view.mirrored:
        columns = columns[::-1]
    return jnp.einsum("hH,HWc,wW->hwc", rows, frame.astype(jnp.float32), columns, precision="highest")
