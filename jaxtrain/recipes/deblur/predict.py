"""Deblurs a video frame by frame, with only three frames in memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.footage import Footage, frame_writer_paths, open_footage, open_frame_writer
from jaxtrain.engine.task import Program, Request, float32_spec, uint8_spec
from jaxtrain.recipes.deblur.data import list_held_out_videos
from jaxtrain.recipes.deblur.model import ModelSettings, restore_frame, to_uint8
from jaxtrain.recipes.deblur.pixel_volume import to_grey
from jaxtrain.trees import Variables

_OUTPUT_NAME = "sharp"


class Restorer:
    """Deblurs a stream of RGB uint8 frames (H, W, 3) of any one size."""

    def __init__(self, model: ModelSettings):
        self._step = jax.jit(partial(_step, model))

    def __call__(self, variables: Variables, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        variables = jax.device_put(variables)
        for time, window in enumerate(_sliding_windows(frames)):
            if time == 0:
                last_output = jax.device_put(np.zeros(window.shape[1:3], np.float32))
            sharp, last_output = self._step(variables, window, last_output, np.bool_(time > 0))
            yield np.asarray(sharp)


def predict(config: ConfigDict, restorer: Restorer, variables: Variables, request: Request) -> None:
    """Deblurs `--input` or, without it, each held-out video."""
    request.refuse_mask()
    if request.input:
        footage_by_name = {_OUTPUT_NAME: open_footage(request.input)}
    else:
        request.destination.refuse_inside(config.data.root)
        footage_by_name = _open_held_out_footage(config)

    output_files = [file for name, footage in footage_by_name.items() for file in frame_writer_paths(footage, name)]
    request.destination.require_free(output_files)
    for name, footage in footage_by_name.items():
        with open_frame_writer(footage, request.output / name) as save:
            for frame in restorer(variables, footage.watched()):
                save(frame)


def export_programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    window = uint8_spec(3, *config.export.size, 3)
    last_output = float32_spec(*config.export.size)
    has_last_output = jax.ShapeDtypeStruct((), bool)
    step = partial(_step, ModelSettings.from_config(config), variables)
    return {"step": Program(step, (window, last_output, has_last_output))}


def _step(
    model: ModelSettings, variables: Variables, window: Array, last_output: Array, has_last_output: Array
) -> tuple[Array, Array]:
    """Restores the middle frame of a window (3, H, W, 3). Returns it as uint8, and in grey (H, W) for the next step."""
    output = restore_frame(model, variables, window[None], last_output[None], has_last_output[None])[0]
    return to_uint8(output), to_grey(output)


def _sliding_windows(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields each frame between its neighbours, as (3, H, W, 3). The first and the last frame are repeated."""
    window = deque[np.ndarray](maxlen=3)
    for frame in frames:
        if not window:
            window.append(frame)
        window.append(frame)
        if len(window) == 3:
            yield np.stack(window)
    if window:
        yield np.stack([window[-2], window[-1], window[-1]])


def _open_held_out_footage(config: ConfigDict) -> dict[str, Footage]:
    footage_by_name = {}
    for video in list_held_out_videos(config):
        blurry_frames = (pair.blurry for pair in video.read_pairs())
        footage_by_name[video.name] = Footage(blurry_frames, len(video.stems), stems=video.stems)
    return footage_by_name
