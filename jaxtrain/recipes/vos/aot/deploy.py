"""`Tracker` as two pure functions, for one mask on the first frame and up to `model.max_objects` objects."""

from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.data.masks import VOID
from jaxtrain.engine.task import Program, pixels
from jaxtrain.recipes.vos.aot import inference
from jaxtrain.recipes.vos.aot.inference import View
from jaxtrain.recipes.vos.aot.memory import Entry, Memory
from jaxtrain.recipes.vos.aot.model import Segmenter
from jaxtrain.recipes.vos.aot.tracking import DEFAULT_MEMORY_FRAMES, NEVER, TrackingSettings
from jaxtrain.trees import Variables

# Plain dicts, lists and tuples, which any process can rebuild. `long` and `short` hold each view's list of blocks.
State = dict[str, Any]


def programs(
    model: Segmenter, test: TrackingSettings, size: tuple[int, ...], variables: Variables
) -> dict[str, Program]:
    """`start(frame, mask) -> state` and `step(state, frame) -> state, labels`."""
    model = model.clone(fused_attention=False)  # cuDNN's kernel cannot be exported.
    views, limit = test.views(size, model.aligned), test.memory_frames
    slots = 1 if test.memory_gap >= NEVER else limit if limit > 0 else DEFAULT_MEMORY_FRAMES

    def start(frame: Array, mask: Array) -> State:
        alone = ((mask == 0) | (mask == VOID)).all()  # As in mask files, 255 is then the object, and otherwise void.
        mask = jnp.where(mask == VOID, alone, mask)
        tops = (inference.encode(model, variables, _as_seen(frame, view)).top for view in views)
        entries = [inference.refer(model, x, variables, top, mask, 0) for x, top in zip(views, tops, strict=True)]
        return {
            "objects": mask.max().astype(jnp.int32),
            "time": jnp.int32(0),
            "long": _plain([[Memory.of(entry, slots).long for entry in own] for own in entries]),
            "short": [_plain(entries)] * test.short_term_skip,  # The oldest first.
        }

    def step(state: State, frame: Array) -> tuple[State, Array]:
        time, filled = state["time"] + 1, jnp.minimum(1 + state["time"] // test.memory_gap, slots)
        all_logits, entries = [], []
        for view, long, short in zip(views, state["long"], state["short"][0], strict=True):
            memories = [Memory(Entry(*x), filled, Entry(*y)) for x, y in zip(long, short, strict=True)]
            features = inference.encode(model, variables, _as_seen(frame, view))
            logits, kept = inference.propagate(model, variables, features, memories)
            all_logits.append([logits])
            labels = remembered = inference.decide(model, (view,), size, [[logits]], state["objects"])
            if test.use_prev_prob:
                remembered = inference.probabilities_to_remember(model, view, size, [logits], state["objects"])
            entries.append(_plain(inference.remember(model, view, variables, kept, remembered, 0)))
        state = state | {"time": time, "short": [*state["short"][1:], entries]}
        if slots > 1:
            # The first slot keeps the given frame, and the others are a ring. A write past the end is dropped.
            slot = jnp.where(time % test.memory_gap == 0, 1 + (time // test.memory_gap - 1) % (slots - 1), slots)
            state["long"] = jax.tree.map(lambda x, new: x.at[:, slot].set(new, mode="drop"), state["long"], entries)
        if len(views) > 1:
            labels = inference.decide(model, tuple(views), size, all_logits, state["objects"])
        return state, labels

    frame, mask = pixels(*size, 3), pixels(*size)
    return {"start": Program(start, (frame, mask)), "step": Program(step, (jax.eval_shape(start, frame, mask), frame))}


def _plain(entries: Any) -> Any:
    return jax.tree.map(tuple, entries, is_leaf=lambda x: isinstance(x, Entry))


def _as_seen(frame: Array, view: View) -> Array:
    """OpenCV's cubic resizing, as the two matrices that it makes of an identity."""
    rows, columns = (
        cv2.resize(np.eye(old, dtype=np.float32), (old, new), interpolation=cv2.INTER_CUBIC)
        for old, new in zip(frame.shape, view.size, strict=False)
    )
    columns = columns[::-1] if view.mirrored else columns
    return jnp.einsum("hH,HWc,wW->hwc", rows, frame.astype(jnp.float32), columns, precision="highest")
