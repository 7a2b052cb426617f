"""The compiled pieces of tracking, for one frame at a time. Labels here are (H, W) and numbered from 1."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.channels import argmax
from jaxtrain.nn.resize import interpolation_matrix, nearest, nearest_indices
from jaxtrain.recipes.vos.aot.blocks import Kept
from jaxtrain.recipes.vos.aot.memory import Entry, Memory
from jaxtrain.recipes.vos.aot.model import STRIDE, Features, Segmenter
from jaxtrain.recipes.vos.sizes import Size
from jaxtrain.trees import Variables

Logits = Sequence[Array]  # For each group of objects, (1, max_objects + 1, h, w).
_VALUES_PER_BAND = 2**23


class View(NamedTuple):
    """How the network sees the video: at which size, and whether mirrored."""

    size: Size
    mirrored: bool


def input_size(
    size: tuple[int, ...], aligned: bool, scale: float = 1, max_long: float = 0, max_short: float = 0
) -> Size:
    """Shrinks `size` to the limits on its edges (0: none), scales it, and rounds it to what the model takes."""
    height, width = map(float, size)
    for edge, limit in ((min, max_short), (max, max_long)):
        if limit and edge(height, width) > limit:
            shrink = limit / edge(height, width)
            height, width = height * shrink, width * shrink
    rows, columns = (max(1, round((int(side * scale) - aligned) / STRIDE)) for side in (height, width))
    return rows * STRIDE + aligned, columns * STRIDE + aligned


def _identities(net: Segmenter, view: View, labels: Array, group: int) -> Array:
    """The embedding of one group's objects, with all others as background. Takes probabilities (C, H, W) too."""
    labels, first = labels[..., ::-1] if view.mirrored else labels, group * net.max_objects
    if labels.ndim == 3:
        objects = nearest(jax.lax.dynamic_slice_in_dim(labels, first + 1, net.max_objects), view.size)
        return net.embed(jnp.concatenate([1 - objects.sum(0, keepdims=True), objects])[None])
    numbers = nearest(labels[None], view.size).astype(jnp.int32) - first
    return net.embed(jnp.where((numbers > 0) & (numbers <= net.max_objects), numbers, 0))


@partial(jax.jit, static_argnums=0)
def encode(model: Segmenter, variables: Variables, image: Array) -> Features:
    return model.bind(variables).encode(image[None])


@partial(jax.jit, static_argnums=(0, 1))
def refer(model: Segmenter, view: View, variables: Variables, top: Array, labels: Array, group: int) -> list[Entry]:
    net = model.bind(variables)
    return net.refer(top, _identities(net, view, labels, group))[1]


@partial(jax.jit, static_argnums=0)
def propagate(
    model: Segmenter, variables: Variables, features: Features, memories: list[Memory]
) -> tuple[Array, list[Kept]]:
    """Logits (1, max_objects + 1, H / 4, W / 4), and what `remember` needs."""
    net = model.bind(variables)
    x, kept = net.propagate(features.top, memories)
    return net.decode(x, features), kept


@partial(jax.jit, static_argnums=(0, 1))
def remember(
    model: Segmenter, view: View, variables: Variables, kept: list[Kept], labels: Array, group: int
) -> list[Entry]:
    net = model.bind(variables)
    return net.entries(kept, _identities(net, view, labels, group))


@partial(jax.jit, donate_argnums=0)
def store(long: list[Entry], entries: list[Entry], slot: int) -> list[Entry]:
    """Writes each block's entry into a slot of its long-term memory, in place."""
    return jax.tree.map(lambda slots, x: slots.at[:, slot].set(x), long, entries)


def _resizers(model: Segmenter, view: View, size: Size, logits: Logits) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrices (H, h) and (W, w) that bring a view's logits to `size`, unmirrored."""
    rows, columns = (
        interpolation_matrix(side, target, model.aligned).astype(np.float32)
        for side, target in zip(logits[0].shape[2:], size, strict=True)
    )
    return rows, columns[::-1] if view.mirrored else columns


def _merged(model: Segmenter, logits: Logits, objects: int, rows: Any, columns: Any) -> Array:
    """Resizes each group's logits, and joins them into those of all objects, (1 + groups * max_objects, H, W)."""
    resized = jnp.einsum("Hh,gchw->gcHw", rows, jnp.concatenate(logits), precision="highest")
    resized = jnp.einsum("gcHw,Ww->gcHW", resized, columns, precision="highest")
    counts = objects - model.max_objects * jnp.arange(len(logits))
    known = jnp.arange(model.max_objects + 1) <= counts[:, None]
    resized = jnp.where(known[:, :, None, None], resized, -1e10)
    if len(logits) == 1:
        return resized[0]
    groups = jax.nn.softmax(resized, axis=1)
    joined = jnp.concatenate([groups[:, 0].prod(0)[None], jax.lax.collapse(groups[:, 1:], 0, 2)])
    merged = jax.scipy.special.logit(joined.clip(1e-5, 1 - 1e-5))
    return jnp.where((jnp.arange(len(joined)) <= objects)[:, None, None], merged, -1e10)


@partial(jax.jit, static_argnums=(0, 1, 2))
def decide(model: Segmenter, views: tuple[View, ...], size: Size, logits: Sequence[Logits], objects: int) -> Array:
    """Returns the labels (H, W) with the highest mean probability over the views.

    It works on bands of rows, so that memory does not grow with the number of objects times the area.
    """
    rows, columns = zip(
        *(_resizers(model, view, size, own) for view, own in zip(views, logits, strict=True)), strict=True
    )
    channels = len(views) * len(logits[0]) * (model.max_objects + 1)
    bands = math.ceil(channels * size[0] * size[1] / _VALUES_PER_BAND)
    banded = [np.pad(x, ((0, -size[0] % bands), (0, 0))).reshape(bands, -1, x.shape[1]) for x in rows]

    def labels_of(band: Sequence[Array]) -> Array:
        merged = [_merged(model, x, objects, *resizers) for x, *resizers in zip(logits, band, columns, strict=True)]
        scores = merged[0] if len(merged) == 1 else jax.nn.softmax(jnp.stack(merged), axis=1).mean(0)
        return argmax(scores[None])[0]

    return jax.lax.map(labels_of, banded).reshape(-1, size[1])[: size[0]]


@partial(jax.jit, static_argnums=(0, 1, 2))
def probabilities(model: Segmenter, view: View, size: Size, logits: Logits, objects: int) -> Array:
    """Returns (C, *size)."""
    return jax.nn.softmax(_merged(model, logits, objects, *_resizers(model, view, size, logits)), axis=0)


@partial(jax.jit, static_argnums=(0, 1, 2))
def probabilities_to_remember(model: Segmenter, view: View, size: Size, logits: Logits, objects: int) -> Array:
    """Returns (C, *view.size): only those pixels of `probabilities` that `remember` would sample."""
    (rows, columns), flip = _resizers(model, view, size, logits), -1 if view.mirrored else 1
    rows = rows[nearest_indices(size[0], view.size[0])]
    columns = columns[::flip][nearest_indices(size[1], view.size[1])][::flip]
    return jax.nn.softmax(_merged(model, logits, objects, rows, columns), axis=0)
