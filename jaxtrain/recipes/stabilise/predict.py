"""Stabilises a video in closed loop: the network's history is made of its own earlier outputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.footage import Footage, frame_writer_paths, open_footage, open_frame_writer
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.engine.task import Program, Request, float32_spec, uint8_spec
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.stabilise import spline
from jaxtrain.recipes.stabilise.data import open_split, resize_frame
from jaxtrain.recipes.stabilise.held_out import list_held_out_videos
from jaxtrain.recipes.stabilise.model import HISTORY, ModelSettings, predict_offsets
from jaxtrain.trees import Variables

_OUTPUT_NAME = "steady"
_COMPARISON_FILE = "side_by_side.mp4"


@dataclass(frozen=True)
class InferenceSettings:
    """What stabilising a video depends on."""

    model: ModelSettings
    input_size: tuple[int, int]  # The network's, `data.size`.
    strength: float  # The multiplier on the offsets, `test.strength`.

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(ModelSettings.from_config(config), tuple(config.data.size), config.test.strength)

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        """The shape of the ring buffer that holds the past outputs."""
        return (max(HISTORY), *self.input_size, 3)


class StabilisedFrame(NamedTuple):
    shaky: np.ndarray  # uint8 (H, W, 3)
    steady: np.ndarray  # uint8 (H, W, 3)
    offsets: Array  # (25, 2)
    kept: float  # The fraction of the output that is not black margin.


class Stabiliser:
    """Stabilises a stream of RGB uint8 frames (H, W, 3) of any one size."""

    def __init__(self, settings: InferenceSettings):
        self._settings = settings
        self._step = jax.jit(partial(_step, settings), static_argnums=0, donate_argnums=2)

    def __call__(self, variables: Variables, frames: Iterable[np.ndarray]) -> Iterator[StabilisedFrame]:
        variables = jax.device_put(variables)
        past_outputs = jnp.zeros(self._settings.buffer_shape)
        for time, frame in enumerate(frames):
            small_frame = resize_frame(frame, self._settings.input_size)
            past_outputs, grid, offsets, kept = self._step(frame.shape[:2], variables, past_outputs, small_frame, time)
            steady = cv2.remap(frame, np.asarray(grid), None, cv2.INTER_CUBIC)
            yield StabilisedFrame(frame, steady, offsets, float(kept))


def predict(config: ConfigDict, stabiliser: Stabiliser, variables: Variables, request: Request) -> None:
    """Stabilises `--input` or, without it, each held-out video, and also writes a side-by-side comparison."""
    request.refuse_mask()
    write = partial(_write_stabilised, stabiliser, variables)
    if request.input:
        footage = open_footage(request.input)
        request.destination.require_free([*frame_writer_paths(footage, _OUTPUT_NAME), _COMPARISON_FILE])
        write(footage, request.output / _OUTPUT_NAME, request.output / _COMPARISON_FILE)
        return
    request.destination.refuse_inside(config.data.root)
    for video in list_held_out_videos(config, open_split(config.data, config.data.split)):
        footage = Footage(video.read_images(), playback=video.playback)
        write(footage, request.output / video.name, request.output / f"{video.name}_{_COMPARISON_FILE}")


def export_programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    settings = InferenceSettings.from_config(config)
    past_outputs = float32_spec(*settings.buffer_shape)
    frame = uint8_spec(*settings.input_size, 3)
    time = jax.ShapeDtypeStruct((), np.int32)
    step = partial(_step, settings, tuple(config.export.size), variables)
    return {"step": Program(step, (past_outputs, frame, time))}


def _step(
    settings: InferenceSettings,
    output_size: tuple[int, int],
    variables: Variables,
    past_outputs: Array,
    frame: Array,
    time: Array,
) -> tuple[Array, Array, Array, Array]:
    """Stabilises one uint8 frame (h, w, 3) at the network's size.

    Returns the updated ring buffer (32, h, w, 3), the sampling grid (H, W, 2) in pixels at `output_size`, the offsets
    (25, 2), and the fraction of the output that is not margin.
    """
    frame = frame.astype(jnp.float32)
    slots = len(past_outputs)
    # The first frame is its own history, and its output then fills the whole buffer.
    history = jnp.where(time == 0, frame, past_outputs[(time - np.array(HISTORY)) % slots])
    frames = jnp.concatenate([history, frame[None]])
    offsets = settings.strength * predict_offsets(settings.model, variables, frames[None])
    output, mask = spline.warp_images(frame[None], offsets)
    past_outputs = jnp.where(time == 0, output, past_outputs.at[time % slots].set(output[0]))
    # The spline is smooth, so its grid can be upsampled instead of evaluated at the full size.
    grid = bilinear(spline.sampling_grid(offsets, *frame.shape[:2]), output_size, aligned=True)
    return past_outputs, spline.to_pixels(grid[0], output_size), offsets[0], mask.mean()


def _write_stabilised(
    stabiliser: Stabiliser, variables: Variables, footage: Footage, path: Path, comparison_path: Path
) -> None:
    with open_frame_writer(footage, path) as save, VideoWriter(comparison_path, footage.playback) as comparison:
        for frame in stabiliser(variables, footage.watched()):
            save(frame.steady)
            comparison.write(np.hstack([frame.shaky, frame.steady]))
