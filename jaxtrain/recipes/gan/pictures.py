"""Draws grids of samples and of augmentations. Images are uint8 (H, W, C), with 1, 3 or 4 channels."""

import math
from collections.abc import Iterable

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.parallel.data_parallel import on_one_device
from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.gan.augment import augment_batch
from jaxtrain.recipes.gan.model import Sampler, to_uint8
from jaxtrain.reports.drawing import tile_grid

_PREVIEW_ROWS = 8
_PREVIEW_COLUMNS = 8


def to_rgb(image: np.ndarray) -> np.ndarray:
    """Converts an image to RGB. A transparent one is composited on white."""
    if image.shape[-1] == 4:
        alpha = image[..., 3:] / 255
        return (255 - (255 - image[..., :3]) * alpha).round().astype(np.uint8)
    return np.broadcast_to(image, (*image.shape[:2], 3))


def image_grid(images: Iterable[np.ndarray], columns: int = 0) -> np.ndarray:
    """Returns the images as one picture, which is square by default and keeps their transparency."""
    tiles = [image if image.shape[-1] == 4 else to_rgb(image) for image in images]
    return tile_grid(tiles, columns or math.ceil(math.sqrt(len(tiles))))


def preview_augmentations(config: ConfigDict, batch: Batch) -> Pictures:
    """Draws a row for each image: the image as it is loaded, followed by several augmented versions."""
    images = batch["image"][:_PREVIEW_ROWS]
    kinds = tuple(config.augment.kinds)

    def augment_column(key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, len(images) + 1)
        return augment_batch(images / np.float32(255), kinds, chance=1.0, keys=keys[1:], batch_key=keys[0])

    column_keys = jax.random.split(jax.random.key(config.seed), _PREVIEW_COLUMNS - 1)
    columns = to_uint8(jax.jit(jax.vmap(augment_column))(column_keys))
    rows = np.concatenate([images[None], columns]).swapaxes(0, 1)
    return {"augmentations": image_grid([image for row in rows for image in row], _PREVIEW_COLUMNS)}


class DrawSamples(Hook):
    """A hook that draws fixed latents through the live generator and its EMA, more often early in the run."""

    def start(self, run: Run) -> None:
        self._sampler = Sampler(run.config)

    def after_step(self, run: Run) -> None:
        if not (multihost.is_first_process() and self._is_due(run)):
            return
        with run.aside():
            for name, variables in (("live", run.state.variables), ("averaged", run.state.final_variables)):
                images = self._sampler.sample(on_one_device(variables), run.config.test.grid**2)
                run.pictures[f"samples/{name}"] = image_grid(images)

    def _is_due(self, run: Run) -> bool:
        test = run.config.test
        pictures_are_on = run.config.picture_every >= 0
        if pictures_are_on and run.step < test.early_steps and run.on_period(test.early_picture_every):
            return True
        return run.due(run.config.picture_every)
