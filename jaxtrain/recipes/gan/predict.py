"""Generating images, their grid, and a walk through the latent space."""

from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image
from tqdm import tqdm

from jaxtrain.data.images import write_picture
from jaxtrain.engine.task import Program, Request, floats
from jaxtrain.errors import UsageError
from jaxtrain.recipes.gan.model import Gan, Sampler, make_model
from jaxtrain.recipes.gan.pictures import on_white, tiled
from jaxtrain.trees import Variables

_LENGTH = 8  # In angles between the two latents, which is about two laps.
_FRAME_MS = 80
_LARGEST_GIF = 2048  # The encoder holds all frames at once.


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    request.refuse_mask()
    if request.input:
        raise UsageError("--input has no use in this recipe. --config.test.seed chooses other images.")
    request.destination.refuse_inside(config.data.root and Path(config.data.root, config.data.train_split))
    sampler, test, output = Sampler(config), config.test, request.output
    for number, image in enumerate(sampler(variables, sampler.latents(test.samples))):
        write_picture(output / "samples" / f"{number:06d}.png", image[..., 0] if image.shape[-1] == 1 else image)
    write_picture(output / "grid.png", tiled(list(sampler(variables, sampler.latents(test.grid**2)))))
    if test.interpolation_frames:
        _write_interpolation(sampler, variables, test, output)


def on_great_circle(start: np.ndarray, end: np.ndarray, position: float) -> np.ndarray:
    """Latents (N, L): `start` at position 0, `end` at 1, and onwards."""
    lengths = np.linalg.norm(start, axis=1) * np.linalg.norm(end, axis=1)
    angle = np.arccos((start * end).sum(1) / lengths)[:, None]
    return (np.sin((1 - position) * angle) * start + np.sin(position * angle) * end) / np.sin(angle)


def _write_interpolation(sampler: Sampler, variables: Variables, test: ConfigDict, output: Path) -> None:
    start, end = np.split(sampler.latents(2 * test.grid**2), 2)
    frames = []
    for number, position in enumerate(
        tqdm(np.linspace(0, _LENGTH, test.interpolation_frames).tolist(), unit="frame", disable=None)
    ):
        picture = tiled([on_white(image) for image in sampler(variables, on_great_circle(start, end, position))])
        if test.save_frames:
            write_picture(output / "interpolation" / f"{number:06d}.png", picture)
        frame = Image.fromarray(picture)
        frame.thumbnail((_LARGEST_GIF, _LARGEST_GIF))
        frames.append(frame.quantize())
    frames[0].save(output / "interpolation.gif", save_all=True, append_images=frames[1:], duration=_FRAME_MS, loop=0)


def programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    latents = floats(config.export.batch_size, config.model.latent_size)
    return {"generate": Program(partial(make_model(config).apply, variables, method=Gan.generate), (latents,))}
