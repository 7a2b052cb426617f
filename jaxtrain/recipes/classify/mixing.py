"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), combined as in timm."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.engine.task import Context
from jaxtrain.trees import Tree

MODES = ("batch", "pair", "element")


@dataclass(frozen=True)
class MixSettings:
    """The config's `mix` section."""

    mixup: float
    cutmix: float
    chance: float
    switch: float
    mode: str

    @property
    def enabled(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def cutmix_chance(self) -> float:
        """The probability that a mixed example uses CutMix rather than Mixup."""
        return self.switch if self.mixup and self.cutmix else float(self.cutmix > 0)


def mix_batch(settings: MixSettings, images: Array, targets: Array, context: Context) -> tuple[Array, Array]:
    """Mixes images (B, H, W, 3) with those of the reversed batch, and targets (B, K) in the same proportion."""
    keys = _mixing_keys(settings.mode, context)
    pixel_weights = jax.vmap(lambda key: _draw_pixel_weights(settings, key, images.shape[1:3]))(keys)
    partner_images, partner_targets = _reverse_batch((images, targets), context.axis)
    target_weights = pixel_weights.mean((1, 2))[:, None]
    mixed_images = partner_images + pixel_weights[..., None] * (images - partner_images)
    mixed_targets = partner_targets + target_weights * (targets - partner_targets)
    return mixed_images, mixed_targets


def _mixing_keys(mode: str, context: Context) -> Array:
    """Returns one key (1,) for the whole batch, or one for each example (B,)."""
    if mode == "batch":
        return context.shared_key[None]
    keys = jax.vmap(jax.random.fold_in, (0, None))(context.keys, 1)
    if mode == "element":
        return keys
    # XOR gives both partners the same key. It is zero for an example that is its own partner, which cannot change.
    bits = jax.random.key_data(keys)
    return jax.random.wrap_key_data(bits ^ _reverse_batch(bits, context.axis))


def _reverse_batch(arrays: Tree, axis: str | None) -> Tree:
    """Reverses the global batch, which is spread over the devices of `axis`."""
    arrays = jax.tree.map(lambda array: array[::-1], arrays)
    if axis is None:
        return arrays
    last_device = lax.axis_size(axis) - 1
    return lax.ppermute(arrays, axis, [(device, last_device - device) for device in range(last_device + 1)])


def _draw_pixel_weights(settings: MixSettings, key: Array, size: tuple[int, ...]) -> Array:
    """Returns the example's weight (H, W) against its partner: constant for Mixup, and 0 inside a box for CutMix."""
    mix_key, cutmix_key, ratio_key, centre_key = jax.random.split(key, 4)
    uses_cutmix = jax.random.bernoulli(cutmix_key, settings.cutmix_chance)
    alpha = jnp.where(uses_cutmix, settings.cutmix, settings.mixup)
    is_mixed = jax.random.bernoulli(mix_key, settings.chance)
    ratio = jnp.where(is_mixed, jax.random.beta(ratio_key, alpha, alpha), 1)

    sides = jnp.array(size)
    centre = jax.random.randint(centre_key, (2,), 0, sides)
    half_box = (sides * jnp.sqrt(1 - ratio)).astype(int) // 2
    offsets = jnp.stack(jnp.indices(size), -1) - centre
    in_box = ((-half_box <= offsets) & (offsets < half_box)).all(-1)
    return jnp.where(uses_cutmix, ~in_box, ratio)
