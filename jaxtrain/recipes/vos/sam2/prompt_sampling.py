"""The prompts of a training clip, as a user might give them. O is the number of objects, and T that of frames."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.recipes.vos.sam2.prompt_encoder import NO_POINT

_BOX_NOISE_SHARE, _BOX_NOISE_PIXELS = 0.1, 20


@dataclass(frozen=True)
class PromptSettings:
    """The config's `train` section."""

    second_start_chance: float
    mask_chance: float
    box_chance: float
    later_correction_chance: float
    corrections: int
    truth_click_chance: float


class PromptPlan(NamedTuple):
    """Which frames get which prompts. One plan serves all objects of a batch."""

    starts: Array  # Boolean (T,): the frames that are run first, without memory.
    corrected: Array  # Boolean (T,): the frames that get correcting clicks.
    uses_masks: Array  # Whether the starting frames get their true masks, and not a box or a click.
    uses_boxes: Array


def draw_plan(settings: PromptSettings, key: Array, frames: int) -> PromptPlan:
    chance_key, frame_key = jax.random.split(key)
    chances = [
        settings.second_start_chance,
        settings.mask_chance,
        settings.box_chance,
        settings.later_correction_chance,
    ]
    second_start, uses_masks, uses_boxes, later_correction = jax.random.bernoulli(chance_key, jnp.array(chances))
    is_first = jnp.arange(frames) == 0
    is_other = jnp.arange(frames) == jax.random.randint(frame_key, (), 1, frames)
    corrected = ~uses_masks & (is_first | is_other & (second_start | later_correction))
    return PromptPlan(is_first | is_other & second_start, corrected, uses_masks, uses_boxes)


@dataclass(frozen=True)
class PointSampler:
    """Draws points (x, y, label) from true masks (O, S, S), with one random key for each object."""

    settings: PromptSettings
    keys: Array

    def first_points(self, time: Array, truth: Array, labelled: Array, as_box: Array) -> Array:
        """Returns (O, 2, 3): a noisy box, or one click and padding."""
        keys = self._keys(time, 0)
        clicks = jax.vmap(_click)(keys, truth, jnp.zeros_like(truth), labelled)
        padded = jnp.stack([clicks, jnp.full_like(clicks, NO_POINT)], axis=1)
        return jnp.where(as_box, jax.vmap(_noisy_box)(keys, truth), padded)

    def correction(self, time: Array, number: Array, truth: Array, labelled: Array, predicted: Array) -> Array:
        """Returns click `number` (from 1) of a frame, (O, 3), on a pixel that the boolean `predicted` has wrong."""
        chance_keys, click_keys = jax.vmap(jax.random.split, out_axes=1)(self._keys(time, number))
        ignores_prediction = jax.vmap(jax.random.uniform)(chance_keys) < self.settings.truth_click_chance
        return jax.vmap(_click)(click_keys, truth, predicted & ~ignores_prediction[:, None, None], labelled)

    def _keys(self, time: Array, number: Array | int) -> Array:
        return jax.vmap(lambda key: jax.random.fold_in(jax.random.fold_in(key, time), number))(self.keys)


def _click(key: Array, truth: Array, predicted: Array, labelled: Array) -> Array:
    """Clicks uniformly among the wrong pixels, or on the background if there are none. Void pixels get no click."""
    wrong = (truth != predicted) & labelled
    region = jnp.where(wrong.any(), wrong, ~truth & labelled)
    row_key, column_key = jax.random.split(key)
    row = jax.random.choice(row_key, len(region), p=region.sum(1).astype(jnp.float32))
    column = jax.random.choice(column_key, region.shape[1], p=region[row].astype(jnp.float32))
    return jnp.array([column, row, truth[row, column]], jnp.float32)


def _noisy_box(key: Array, truth: Array) -> Array:
    """Returns the two corners (2, 3). As in the original, an absent object's box is inside out."""
    side, positions = len(truth), jnp.arange(len(truth))
    occupied = jnp.stack([truth.any(0), truth.any(1)])
    first, last = jnp.where(occupied, positions, side).min(1), jnp.where(occupied, positions, -1).max(1)
    noise = jnp.minimum(_BOX_NOISE_SHARE * (last - first), _BOX_NOISE_PIXELS) * jax.random.uniform(
        key, (2, 2), minval=-1
    )
    return jnp.column_stack([(jnp.stack([first, last]) + noise).clip(0, side - 1), jnp.array([2.0, 3.0])])
