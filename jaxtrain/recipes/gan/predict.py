"""Writes generated images, a grid of them, and an animation that interpolates between latents."""

from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image
from tqdm import tqdm

from jaxtrain.data.images import write_picture
from jaxtrain.engine.task import Program, Request, float32_spec
from jaxtrain.errors import UsageError
from jaxtrain.recipes.gan.model import Gan, ModelSettings, Sampler, make_model
from jaxtrain.recipes.gan.pictures import image_grid, to_rgb
from jaxtrain.trees import Variables

# Random latents are nearly orthogonal, so eight times the angle between them is about two laps of their great circle.
_LAST_POSITION = 8
_GIF_FRAME_MS = 80
_MAX_GIF_SIDE = 2048  # The encoder holds all frames in memory at once.


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    """Writes `samples/`, `grid.png` and `interpolation.gif`."""
    request.refuse_mask()
    if request.input:
        raise UsageError("--input has no use in this recipe. --config.test.seed chooses other images.")
    if config.data.root:
        request.destination.refuse_inside(Path(config.data.root, config.data.train_split))
    sampler = Sampler(config)
    test = config.test
    for index, image in enumerate(sampler.sample(variables, test.samples)):
        is_grey = image.shape[-1] == 1
        write_picture(request.output / "samples" / f"{index:06d}.png", image[..., 0] if is_grey else image)
    write_picture(request.output / "grid.png", image_grid(sampler.sample(variables, test.grid**2)))
    if test.interpolation_frames:
        _write_interpolation(sampler, variables, test, request.output)


def slerp(start: np.ndarray, end: np.ndarray, position: float) -> np.ndarray:
    """Interpolates latents (N, L) spherically: `start` at position 0, `end` at 1, and on round the circle beyond."""
    norms = np.linalg.norm(start, axis=1) * np.linalg.norm(end, axis=1)
    angle = np.arccos((start * end).sum(1) / norms)[:, None]
    return (np.sin((1 - position) * angle) * start + np.sin(position * angle) * end) / np.sin(angle)


def _write_interpolation(sampler: Sampler, variables: Variables, test: ConfigDict, output: Path) -> None:
    start, end = np.split(sampler.latents(2 * test.grid**2), 2)
    positions = np.linspace(0, _LAST_POSITION, test.interpolation_frames).tolist()
    frames = []
    for index, position in enumerate(tqdm(positions, unit="frame", disable=None)):
        images = sampler.generate(variables, slerp(start, end, position))
        picture = image_grid(map(to_rgb, images))
        if test.save_frames:
            write_picture(output / "interpolation" / f"{index:06d}.png", picture)
        frame = Image.fromarray(picture)
        frame.thumbnail((_MAX_GIF_SIDE, _MAX_GIF_SIDE))
        frames.append(frame.quantize())
    first, *others = frames
    first.save(output / "interpolation.gif", save_all=True, append_images=others, duration=_GIF_FRAME_MS, loop=0)


def export_programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    model = make_model(ModelSettings.from_config(config))
    latents = float32_spec(config.export.batch_size, config.model.latent_size)
    return {"generate": Program(partial(model.apply, variables, method=Gan.generate), (latents,))}
