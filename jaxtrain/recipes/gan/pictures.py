"""Grids of images, which are uint8 (H, W, C) with 1, 3 or 4 channels."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.parallel.data_parallel import on_one_device
from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.gan.augment import augmented
from jaxtrain.recipes.gan.model import Sampler, as_pixels
from jaxtrain.reports.drawing import grid

_PREVIEWED = 8


def on_white(image: np.ndarray) -> np.ndarray:
    """As RGB."""
    if image.shape[-1] == 4:
        return (255 - (255 - image[..., :3]) * (image[..., 3:] / 255)).round().astype(np.uint8)
    return np.broadcast_to(image, (*image.shape[:2], 3))


def tiled(images: Sequence[np.ndarray], columns: int = 0) -> np.ndarray:
    """By default as a square. Transparency is kept."""
    cells = [image if image.shape[-1] == 4 else on_white(image) for image in images]
    return grid(cells, columns or math.ceil(math.sqrt(len(cells))))


def augmentation_preview(config: ConfigDict, batch: Batch) -> Pictures:
    """A row for each image: as it is loaded, and then several times augmented."""
    images = batch["image"][:_PREVIEWED]

    def version(key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, len(images) + 1)
        return augmented(images / np.float32(255), config.augment.kinds, 1.0, keys[1:], keys[0])

    versions = as_pixels(jax.jit(jax.vmap(version))(jax.random.split(jax.random.key(config.seed), _PREVIEWED - 1)))
    rows = np.concatenate([images[None], versions]).swapaxes(0, 1)
    return {"augmentations": tiled([image for row in rows for image in row], _PREVIEWED)}


class DrawSamples(Hook):
    """The same latents through the live and the averaged generator, more often early in the run."""

    def start(self, run: Run) -> None:
        self._sampler = Sampler(run.config)

    def after_step(self, run: Run) -> None:
        every, test = run.config.picture_every, run.config.test
        early = every >= 0 and run.step < test.early_steps and run.on_period(test.early_picture_every)
        if multihost.is_first() and (early or run.due(every)):
            with run.aside():
                for name, variables in (("live", run.state.variables), ("averaged", run.state.final_variables)):
                    images = self._sampler(on_one_device(variables), self._sampler.latents(test.grid**2))
                    run.pictures[f"samples/{name}"] = tiled(list(images))
