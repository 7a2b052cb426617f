"""Steadying a video in closed loop: the network's history is its own outputs."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.footage import Footage, files_saved_like, open_footage, saved_like
from jaxtrain.data.video_files import VideoWriter
from jaxtrain.engine.task import Program, Request, floats, pixels
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.stabilise import spline
from jaxtrain.recipes.stabilise.data import open_split, resized, whole_videos
from jaxtrain.recipes.stabilise.model import HISTORY, offsets_of
from jaxtrain.trees import Variables

_NAME, _COMPARISON = "steady", "side_by_side.mp4"


class Steadied(NamedTuple):
    shaky: np.ndarray
    steady: np.ndarray
    offsets: Array  # (25, 2).
    kept: float  # The share of the output that is not margin.


def _step(
    config: ConfigDict, size: tuple[int, int], variables: Variables, past: Array, frame: Array, time: Array
) -> tuple:
    """`past` is a ring of outputs at the network's size. The spline is smooth, so its grid can be resized."""
    frame = frame.astype(jnp.float32)
    history = jnp.where(time == 0, frame, past[(time - np.array(HISTORY)) % len(past)])
    offsets = config.test.strength * offsets_of(config, variables, jnp.concatenate([history, frame[None]])[None])
    output, mask = spline.transformed(frame[None], offsets)
    past = jnp.where(time == 0, output, past.at[time % len(past)].set(output[0]))
    grid = bilinear(spline.grid(offsets, *frame.shape[:2]), size, aligned=True)
    return past, spline.in_pixels(grid[0], size), offsets[0], mask.mean()


class Stabiliser:
    """Of RGB uint8 frames (H, W, 3) of any one size."""

    def __init__(self, config: ConfigDict):
        self._size, self._step = config.data.size, jax.jit(partial(_step, config), static_argnums=0, donate_argnums=2)

    def __call__(self, variables: Variables, frames: Iterable[np.ndarray]) -> Iterator[Steadied]:
        variables, past = jax.device_put(variables), jnp.zeros((max(HISTORY), *self._size, 3))
        for time, frame in enumerate(frames):
            past, grid, offsets, kept = self._step(frame.shape[:2], variables, past, resized(frame, self._size), time)
            steady = cv2.remap(frame, np.asarray(grid), None, cv2.INTER_CUBIC)
            yield Steadied(frame, steady, offsets, float(kept))


def predict(config: ConfigDict, stabiliser: Stabiliser, variables: Variables, request: Request) -> None:
    request.refuse_mask()
    output = request.output
    if request.input:
        footage = open_footage(request.input)
        request.destination.require_free([*files_saved_like(footage, _NAME), _COMPARISON])
        _write(stabiliser, variables, footage, output / _NAME, output / _COMPARISON)
        return
    request.destination.refuse_inside(config.data.root)
    for video in whole_videos(config, open_split(config.data, config.data.split)):
        footage = Footage((frame for frame, _ in video.frames()), rate=video.rate)
        _write(stabiliser, variables, footage, output / video.name, output / f"{video.name}_{_COMPARISON}")


def _write(stabiliser: Stabiliser, variables: Variables, footage: Footage, path: Path, comparison: Path) -> None:
    with saved_like(footage, path) as save, VideoWriter(comparison, footage.rate) as beside:
        for frame in stabiliser(variables, footage.watched()):
            save(frame.steady)
            beside.write(np.hstack([frame.shaky, frame.steady]))


def programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    frame = (*config.data.size, 3)
    arguments = floats(max(HISTORY), *frame), pixels(*frame), jax.ShapeDtypeStruct((), np.int32)
    return {"step": Program(partial(_step, config, tuple(config.export.size), variables), arguments)}
