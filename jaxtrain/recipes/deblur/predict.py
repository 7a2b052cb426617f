"""Restoring a video in order, with three frames in memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.footage import Footage, files_saved_like, open_footage, saved_like
from jaxtrain.engine.task import Program, Request, floats, pixels
from jaxtrain.recipes.deblur.data import held_out
from jaxtrain.recipes.deblur.model import as_pixels, restored
from jaxtrain.recipes.deblur.pixel_volume import grey
from jaxtrain.trees import Variables

_NAME = "sharp"


def _with_neighbours(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """(3, H, W, 3) for each frame. At the ends it is its own neighbour."""
    window = deque[np.ndarray](maxlen=3)
    for frame in frames:
        window.extend([frame] if window else [frame, frame])
        if len(window) == 3:
            yield np.stack(window)
    if window:
        yield np.stack([window[-2], window[-1], window[-1]])


def _step(config: ConfigDict, variables: Variables, blurry: Array, earlier: Array, follows: Array) -> tuple[Array, ...]:
    output = restored(config, variables, blurry[None], earlier[None], follows[None])[0]
    return as_pixels(output), grey(output)


class Restorer:
    """RGB uint8 frames (H, W, 3) of any one size, in and out."""

    def __init__(self, config: ConfigDict):
        self._step = jax.jit(partial(_step, config))

    def __call__(self, variables: Variables, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        variables, earlier = jax.device_put(variables), None
        for time, blurry in enumerate(_with_neighbours(frames)):
            earlier = earlier if time else jax.device_put(np.zeros(blurry.shape[1:3], np.float32))
            sharp, earlier = self._step(variables, blurry, earlier, np.bool_(time))
            yield np.asarray(sharp)


def predict(config: ConfigDict, restorer: Restorer, variables: Variables, request: Request) -> None:
    request.refuse_mask()
    if request.input:
        named = {_NAME: open_footage(request.input)}
    else:
        request.destination.refuse_inside(config.data.root)
        videos = held_out(config)
        named = {x.name: Footage((pair.blurry for pair in x.frames()), len(x.stems), stems=x.stems) for x in videos}
    request.destination.require_free([file for name, x in named.items() for file in files_saved_like(x, name)])
    for name, footage in named.items():
        with saved_like(footage, request.output / name) as save:
            for frame in restorer(variables, footage.watched()):
                save(frame)


def programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    arguments = pixels(3, *config.export.size, 3), floats(*config.export.size), jax.ShapeDtypeStruct((), bool)
    return {"step": Program(partial(_step, config, variables), arguments)}
