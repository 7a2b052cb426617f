"""The compiled steps of tracking, each for a single frame. Labels are (H, W), with the objects numbered from 1.

The network handles `model.max_objects` objects at a time, so more of them are tracked in groups, with a memory each.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.channels import argmax
from jaxtrain.nn.resize import interpolation_matrix, nearest_indices
from jaxtrain.recipes.vos.aot.blocks import PendingEntry
from jaxtrain.recipes.vos.aot.memory import Entry, Memory
from jaxtrain.recipes.vos.aot.model import MASKED_LOGIT, STRIDE, Features, Segmenter
from jaxtrain.recipes.vos.sizes import Size
from jaxtrain.trees import Variables

Logits = Sequence[Array]  # There is one array (1, max_objects + 1, h, w) for each group of objects.
_VALUES_PER_BAND = 2**23


class View(NamedTuple):
    """One test-time augmentation: the size at which the network sees the video, and whether it is mirrored."""

    size: Size
    mirrored: bool


def input_size(
    size: tuple[int, ...], aligned: bool, scale: float = 1, max_long: float = 0, max_short: float = 0
) -> Size:
    """Shrinks `size` to the limits on its sides, unless they are 0, scales it, and rounds it to the model's grid."""
    height, width = map(float, size)
    for pick_side, limit in ((min, max_short), (max, max_long)):
        side = pick_side(height, width)
        if limit and side > limit:
            factor = limit / side
            height, width = height * factor, width * factor
    extra_pixel = int(aligned)

    def round_to_grid(side: float) -> int:
        cells = max(1, round((int(side * scale) - extra_pixel) / STRIDE))
        return cells * STRIDE + extra_pixel

    return round_to_grid(height), round_to_grid(width)


def _sampled_pixels(size: tuple[int, ...], view: View) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the columns of a frame of `size` that a view samples."""
    rows, columns = map(nearest_indices, size, view.size)
    return rows, size[1] - 1 - columns if view.mirrored else columns


def in_view(labels: Any, view: View) -> Any:
    """Mirrors and resizes labels (H, W). The network's programs take these, and so serve all frames of one view."""
    rows, columns = _sampled_pixels(labels.shape, view)
    return labels[rows][:, columns]


def _embed_group(network: Segmenter, labels: Array, group: int) -> Array:
    """Returns the identity embedding of one group's objects, from labels or probabilities (C, ...) `in_view`.

    The objects of other groups count as background.
    """
    group_size = network.max_objects
    objects_before = group * group_size
    if labels.ndim == 3:
        objects = jax.lax.dynamic_slice_in_dim(labels, objects_before + 1, group_size)
        background = 1 - objects.sum(0, keepdims=True)
        return network.embed(jnp.concatenate([background, objects])[None])
    group_labels = labels[None].astype(jnp.int32) - objects_before
    in_group = (group_labels > 0) & (group_labels <= group_size)
    return network.embed(jnp.where(in_group, group_labels, 0))


@partial(jax.jit, static_argnums=0)
def encode(model: Segmenter, variables: Variables, image: Array) -> Features:
    """Returns the features of an RGB image (H, W, 3) in 0..255, as a batch of one."""
    return model.bind(variables).encode(image[None])


@partial(jax.jit, static_argnums=0)
def make_reference_entries(
    model: Segmenter, variables: Variables, top: Array, labels: Array, group: int
) -> list[Entry]:
    """Returns each block's memory entry for a reference frame, from its `Features.top` and its labels `in_view`."""
    network = model.bind(variables)
    _, entries = network.refer(top, _embed_group(network, labels, group))
    return entries


@partial(jax.jit, static_argnums=0)
def propagate(
    model: Segmenter, variables: Variables, features: Features, memories: list[Memory], background_bias: float = 0.0
) -> tuple[Array, list[PendingEntry]]:
    """Returns one group's logits (1, max_objects + 1, H / 4, W / 4), and the features for its memory entries."""
    network = model.bind(variables)
    decoder_input, kept = network.propagate(features.top, memories)
    return network.decode(decoder_input, features).at[:, 0].add(background_bias), kept


@partial(jax.jit, static_argnums=0)
def make_propagated_entries(
    model: Segmenter, variables: Variables, kept: list[PendingEntry], labels: Array, group: int
) -> list[Entry]:
    """Returns each block's memory entry for a propagated frame, from its predicted labels or probabilities."""
    network = model.bind(variables)
    return network.entries(kept, _embed_group(network, labels, group))


@partial(jax.jit, static_argnums=1)
def long_term_memory(entries: list[Entry], slots: int) -> list[Entry]:
    """Returns each block's long-term memory, with its entry in the first slot."""
    return [Memory.of(entry, slots).long for entry in entries]


@partial(jax.jit, donate_argnums=0)
def store(long_term: list[Entry], entries: list[Entry], slot: int) -> list[Entry]:
    """Writes each block's entry into a slot of its long-term memory, in place."""
    return jax.tree.map(lambda slots, x: slots.at[:, slot].set(x), long_term, entries)


def _resize_matrices(model: Segmenter, view: View, size: Size, logits: Logits) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrices (H, h) and (W, w) that resize a view's logits to `size` and undo its mirroring."""
    height, width = logits[0].shape[2:]
    rows = interpolation_matrix(height, size[0], model.aligned).astype(np.float32)
    columns = interpolation_matrix(width, size[1], model.aligned).astype(np.float32)
    return rows, columns[::-1] if view.mirrored else columns


def _merge_groups(model: Segmenter, logits: Logits, object_count: int, rows: Any, columns: Any) -> Array:
    """Resizes each group's logits, and merges them into (1 + groups * max_objects, H, W) by soft aggregation.

    A pixel's probability of being background is the product of that in each group.
    """
    resized = jnp.einsum("Hh,gchw->gcHw", rows, jnp.concatenate(logits), precision="highest")
    resized = jnp.einsum("gcHw,Ww->gcHW", resized, columns, precision="highest")
    objects_in_group = object_count - model.max_objects * jnp.arange(len(logits))
    is_used = jnp.arange(model.max_objects + 1) <= objects_in_group[:, None]
    resized = jnp.where(is_used[:, :, None, None], resized, MASKED_LOGIT)
    if len(logits) == 1:
        return resized[0]
    group_probabilities = jax.nn.softmax(resized, axis=1)
    background = group_probabilities[:, 0].prod(0)[None]
    objects = jax.lax.collapse(group_probabilities[:, 1:], 0, 2)
    merged = jax.scipy.special.logit(jnp.concatenate([background, objects]).clip(1e-5, 1 - 1e-5))
    is_used = jnp.arange(len(merged)) <= object_count
    return jnp.where(is_used[:, None, None], merged, MASKED_LOGIT)


@partial(jax.jit, static_argnums=(0, 1, 2))
def predict_labels(
    model: Segmenter, views: tuple[View, ...], size: Size, logits: Sequence[Logits], objects: int
) -> Array:
    """Returns the labels (H, W) with the highest mean probability over the views.

    It works on bands of rows, so that memory does not grow with the number of objects times the area.
    """
    height, width = size
    channels = len(views) * len(logits[0]) * (model.max_objects + 1)
    band_count = math.ceil(channels * height * width / _VALUES_PER_BAND)
    banded_rows, columns_by_view = [], []
    for view, view_logits in zip(views, logits, strict=True):
        rows, columns = _resize_matrices(model, view, size, view_logits)
        padded_rows = np.pad(rows, ((0, -height % band_count), (0, 0)))
        banded_rows.append(padded_rows.reshape(band_count, -1, rows.shape[1]))
        columns_by_view.append(columns)

    def label_band(rows_by_view: Sequence[Array]) -> Array:
        merged = [
            _merge_groups(model, view_logits, objects, rows, columns)
            for view_logits, rows, columns in zip(logits, rows_by_view, columns_by_view, strict=True)
        ]
        scores = merged[0] if len(merged) == 1 else jax.nn.softmax(jnp.stack(merged), axis=1).mean(0)
        return argmax(scores[None])[0]

    return jax.lax.map(label_band, banded_rows).reshape(-1, width)[:height]


@partial(jax.jit, static_argnums=(0, 1, 2))
def probabilities(model: Segmenter, view: View, size: Size, logits: Logits, objects: int) -> Array:
    """Returns one view's probabilities (1 + groups * max_objects, *size)."""
    rows, columns = _resize_matrices(model, view, size, logits)
    return jax.nn.softmax(_merge_groups(model, logits, objects, rows, columns), axis=0)


@partial(jax.jit, static_argnums=(0, 1, 2))
def memory_probabilities(model: Segmenter, view: View, size: Size, logits: Logits, objects: int) -> Array:
    """Returns (C, *view.size): `probabilities` as the view sees them, without computing the other pixels."""
    rows, columns = _resize_matrices(model, view, size, logits)
    row_indices, column_indices = _sampled_pixels(size, view)
    return jax.nn.softmax(_merge_groups(model, logits, objects, rows[row_indices], columns[column_indices]), axis=0)
