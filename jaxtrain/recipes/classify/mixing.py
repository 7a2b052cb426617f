"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), as timm combines them."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Context
from jaxtrain.trees import Tree

MODES = ("batch", "pair", "element")


def _partners(arrays: Tree, axis: str | None) -> Tree:
    """The batch in reverse, over all devices."""
    arrays = jax.tree.map(lambda x: x[::-1], arrays)
    if axis is None:
        return arrays
    return lax.ppermute(arrays, axis, list(enumerate(reversed(range(lax.axis_size(axis))))))


def _own_pixels(settings: ConfigDict, key: Array, size: tuple[int, ...]) -> Array:
    """(H, W): how much of each pixel stays the example's own."""
    mix_key, cut_key, share_key, centre_key = jax.random.split(key, 4)
    cut_chance = settings.switch if settings.mixup and settings.cutmix else float(settings.cutmix > 0)
    cuts = jax.random.bernoulli(cut_key, cut_chance)
    alpha = jnp.where(cuts, settings.cutmix, settings.mixup)
    share = jnp.where(jax.random.bernoulli(mix_key, settings.chance), jax.random.beta(share_key, alpha, alpha), 1)

    sides = jnp.array(size)
    centre, half = jax.random.randint(centre_key, (2,), 0, sides), (sides * jnp.sqrt(1 - share)).astype(int) // 2
    offsets = jnp.stack(jnp.indices(size), -1) - centre
    return jnp.where(cuts, ~((-half <= offsets) & (offsets < half)).all(-1), share)


def mixed(settings: ConfigDict, images: Array, targets: Array, context: Context) -> tuple[Array, Array]:
    """Images (B, H, W, 3) and targets (B, K), each blended with its partner's by the share of the pixels."""
    keys = context.shared_key[None]
    if settings.mode != "batch":
        keys = jax.vmap(jax.random.fold_in, (0, None))(context.keys, 1)
    if settings.mode == "pair":  # Both get the same key. An example that is its own partner stays as it is anyway.
        bits = jax.random.key_data(keys)
        keys = jax.random.wrap_key_data(bits ^ _partners(bits, context.axis))
    own = jax.vmap(lambda key: _own_pixels(settings, key, images.shape[1:3]))(keys)
    other_images, other_targets = _partners((images, targets), context.axis)
    share = own.mean((1, 2))[:, None]
    return other_images + own[..., None] * (images - other_images), other_targets + share * (targets - other_targets)
