"""The compiled pieces of tracking. None of their shapes depends on how full the memory is."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.vos.sam2.memory_attention import Prepared
from jaxtrain.recipes.vos.sam2.model import ABSENT_LOGIT, Features, Memory, Sam2, take_each
from jaxtrain.trees import Variables

_STABILITY_MARGIN, _LEAST_STABILITY = 0.05, 0.98


class Frame(NamedTuple):
    """All of the work on a frame that its objects share."""

    features: Features
    without_memory: Array
    prepared: Prepared
    projected: Array


class Segmentation(NamedTuple):
    logits: Array  # (O, S / 4, S / 4)
    score: Array  # (O,): above 0 if the object is in the frame.
    iou: Array  # (O,): the IoU that the mask is expected to have.
    pointer: Array  # (O, C)


@partial(jax.jit, static_argnums=0)
def encode(model: Sam2, variables: Variables, image: Array) -> Frame:
    net = model.bind(variables)
    features = net.encode(image[None])
    top = features.top
    return Frame(features, net.without_memory(top), net.prepare_reading(top), net.project_for_memory(top))


@partial(jax.jit, static_argnums=0)
def read_memory(model: Sam2, variables: Variables, prepared: Prepared, memories: Sequence[Memory]) -> Array:
    """Takes one `Memory` for each object, without the first axis and with its entries and pointers as lists."""
    stacked = [
        memory._replace(entries=jnp.concatenate(memory.entries), pointers=jnp.concatenate(memory.pointers))
        for memory in memories
    ]
    memory = jax.tree.map(lambda *parts: jnp.stack(parts), *stacked)
    return model.bind(variables).read_memory(prepared, memory, differentiable=False)


@partial(jax.jit, static_argnums=0)
def dense_prompt(model: Sam2, variables: Variables, logits: Array | None) -> Array:
    return model.bind(variables).dense_prompt(logits)


@partial(jax.jit, static_argnums=0)
def dense_prompt_of_mask(model: Sam2, variables: Variables, masks: Array) -> Array:
    net = model.bind(variables)
    return net.dense_prompt(net.mask_as_logits(masks))


@partial(jax.jit, static_argnums=0)
def segment(
    model: Sam2, variables: Variables, features: Features, image: Array, points: Array, ambiguous: Array, stable: bool
) -> Segmentation:
    """Decodes the map (O, g, g, C), which includes its dense prompt.

    With `stable`, the best of masks 1 to 3 replaces a mask 0 whose area depends much on the threshold.
    """
    net = model.bind(variables)
    decoded = net.decode(image, points)
    choice = net.choose(decoded, ambiguous)

    def logits_and_index() -> tuple[Array, Array]:
        masks = model.bind(variables).masks(decoded, features)  # A bound module must not enter a branch.
        inner, outer = ((masks[:, 0] > level).sum((1, 2)) for level in (_STABILITY_MARGIN, -_STABILITY_MARGIN))
        is_unstable = stable & ~ambiguous & (inner < _LEAST_STABILITY * outer)
        index = jnp.where(is_unstable, 1 + decoded.ious[:, 1:].argmax(1), choice.best)
        return jnp.where(decoded.score[:, None, None] > 0, take_each(masks, index), ABSENT_LOGIT), index

    def all_absent() -> tuple[Array, Array]:
        return jnp.full((len(image), *features.stride4.shape[1:3]), ABSENT_LOGIT, jnp.float32), choice.best

    logits, index = lax.cond(decoded.score.max() > 0, logits_and_index, all_absent)
    return Segmentation(logits, decoded.score, take_each(decoded.ious, index), choice.pointer)


@partial(jax.jit, static_argnums=0)
def remember(model: Sam2, variables: Variables, projected: Array, logits: Array, score: Array, hard: bool) -> Array:
    """Returns the memory entries of the logits (O, S / 4, S / 4). With `hard`, the masks are thresholded."""
    logits = bilinear(logits, (4 * logits.shape[1],) * 2, aligned=False)
    return model.bind(variables).remember(projected, jnp.where(hard, logits > 0, jax.nn.sigmoid(logits)), score)
