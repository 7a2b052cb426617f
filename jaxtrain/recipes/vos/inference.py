"""The compiled pieces of tracking, for one frame at a time. Labels here are (H, W) and numbered from 1."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.engine.task import Variables
from jaxtrain.nn.channels import argmax
from jaxtrain.nn.resize import nearest
from jaxtrain.recipes.vos.blocks import Kept
from jaxtrain.recipes.vos.memory import Entry, Memory
from jaxtrain.recipes.vos.model import STRIDE, Features, Segmenter, full_size_logits

Size = tuple[int, int]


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


def _merged(model: Segmenter, view: View, size: Size, logits: Sequence[Array], objects: int) -> Array:
    """From each group's logits to those of all objects, (1, 1 + groups * max_objects, *size), unmirrored."""
    counts = objects - model.max_objects * jnp.arange(len(logits))
    merged = full_size_logits(jnp.concatenate(logits), counts, size, model.aligned)
    if len(logits) > 1:
        groups = jax.nn.softmax(merged, axis=1)
        joined = jnp.concatenate([groups[:, 0].prod(0)[None], groups[:, 1:].reshape(-1, *size)])
        merged = jax.scipy.special.logit(joined.clip(1e-5, 1 - 1e-5))[None]
        merged = jnp.where((jnp.arange(len(joined)) <= objects)[:, None, None], merged, -1e10)
    return merged[..., ::-1] if view.mirrored else merged


@partial(jax.jit, static_argnums=(0, 1, 2))
def decide(model: Segmenter, view: View, size: Size, logits: Sequence[Array], objects: int) -> Array:
    return argmax(_merged(model, view, size, logits, objects))[0]


@partial(jax.jit, static_argnums=(0, 1, 2))
def probabilities(model: Segmenter, view: View, size: Size, logits: Sequence[Array], objects: int) -> Array:
    return jax.nn.softmax(_merged(model, view, size, logits, objects)[0], axis=0)
