"""Synthetic motion with exact optical flow: a camera moves over a background while cut-outs move in front of it.

Time is continuous, so that motion blur can be rendered as the mean of sub-frames.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import rescale
from jaxtrain.data.motion.reels import SourceVideo
from jaxtrain.data.motion.settings import BlurSettings, MotionSettings
from jaxtrain.data.scenes import blob_mask

_GAMMA = 2.2
_TO_LINEAR_LIGHT = (np.arange(256, dtype=np.float32) / 255) ** _GAMMA
_RELATIVE_SPEEDS = np.array([1, 1, 0.25, 0.15, 0.04, 0.04])  # There is one for each parameter of `homography`.
_IDENTITY = np.eye(3)

Trajectory = Callable[[float], np.ndarray]  # It maps a time to the homography from the frame to a layer's image.


def homography(moves: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Returns a homography (3, 3) on (x, y, 1), about the centre of a frame of that height and width.

    `moves` (6,) holds the shifts in x and y, the rotation, the zoom and two perspective tilts. Each is measured in the
    pixels by which it moves a corner of the frame.
    """
    radius = math.hypot(*size) / 2
    rotation, log_zoom, *tilts = moves[2:] / radius
    cos = np.exp(log_zoom) * np.cos(rotation)
    sin = np.exp(log_zoom) * np.sin(rotation)
    about_origin = np.array([[cos, -sin, moves[0]], [sin, cos, moves[1]], [*np.divide(tilts, radius), 1]])
    centre = (np.array(size[::-1]) - 1) / 2
    return _translation(centre) @ about_origin @ _translation(-centre)


def _translation(offset: np.ndarray) -> np.ndarray:
    return np.array([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1]])


def apply_homography(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies a homography (3, 3) to points (..., 2), which are (x, y)."""
    return cv2.perspectiveTransform(points.reshape(1, -1, 2).astype(np.float32), matrix).reshape(points.shape)


class _Layer(NamedTuple):
    image: Callable[[float], np.ndarray]  # It maps a time to RGB for the background, and to RGBA for a cut-out.
    pose: Trajectory


def _random_trajectory(
    rng: np.random.Generator, motion: MotionSettings | ConfigDict, size: Sequence[int], offset: np.ndarray
) -> Trajectory:
    """Returns a sinusoidal oscillation about the pose in which the frame's top left corner lies at `offset`."""
    frequencies = 2 * np.pi / rng.uniform(motion.period[0], motion.period[1], 6)
    phases = rng.uniform(0, 2 * np.pi, 6)
    peak_speeds = rng.uniform(*motion.speed) * _RELATIVE_SPEEDS
    amplitudes = np.minimum(peak_speeds / frequencies, _RELATIVE_SPEEDS * math.hypot(*size))
    return lambda time: _translation(offset) @ homography(amplitudes * np.sin(frequencies * time + phases), size)


def _random_cut_out(rng: np.random.Generator, image: np.ndarray, radius: float) -> np.ndarray:
    """Returns a blob-shaped piece of an image, as a square RGBA sprite."""
    alpha = blob_mask(rng, max(radius, 2))
    side = len(alpha)
    image = rescale(image, max(1, (side + 1) / min(image.shape[:2])))
    top, left = rng.integers(np.subtract(image.shape[:2], side) + 1)
    return np.dstack([image[top : top + side, left : left + side], alpha])


def _random_object(
    rng: np.random.Generator, reels: Sequence[SourceVideo], motion: MotionSettings | ConfigDict, size: Sequence[int]
) -> _Layer:
    """Returns a cut-out from a random frame of the `reels`, which moves about a random point of the view."""
    reel = reels[int(rng.integers(len(reels)))]
    image = reel.frame(int(rng.integers(reel.length)))
    sprite = _random_cut_out(rng, image, radius=rng.uniform(0.1, 0.3) * min(size))
    centre = rng.random(2) * np.array(size[::-1])
    return _Layer(lambda time: sprite, _random_trajectory(rng, motion, size, len(sprite) / 2 - centre))


class Shot:
    """A synthetic video of layers that move by random homographies. Frames are RGB uint8 (H, W, 3)."""

    def __init__(
        self,
        rng: np.random.Generator,
        backdrop: Callable[[int], np.ndarray],
        others: Sequence[SourceVideo],
        size: Sequence[int],
        motion: MotionSettings | ConfigDict,
        stride: int = 0,
    ):
        """Draws the motion. The `backdrop` video advances by `stride` frames per frame, and `others` give cut-outs."""
        self._size = tuple(size)
        backdrop = cache(backdrop)
        offset = rng.random(2) * np.subtract(backdrop(0).shape[1::-1], size[::-1])
        camera = _random_trajectory(rng, motion, size, offset)
        self._background = _Layer(lambda time: backdrop(round(time * stride)), camera)
        object_count = rng.integers(motion.objects[0], motion.objects[1] + 1)
        self._objects = [_random_object(rng, others, motion, size) for _ in range(object_count)]

    def sharp(self, time: float, view: np.ndarray = _IDENTITY) -> np.ndarray:
        """Returns the frame at `time`. The homography `view` maps a shaken camera's pixels to the steady one's."""
        frame = self._warp(self._background, time, view, cv2.BORDER_REFLECT_101)
        for layer in self._objects:
            rgba = self._warp(layer, time, view)
            alpha = rgba[..., 3] / np.float32(255)
            frame = cv2.blendLinear(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), frame, alpha, 1 - alpha)
        return frame

    def blurry(self, time: int, rng: np.random.Generator, blur: BlurSettings | ConfigDict) -> np.ndarray:
        """Returns the mean, in linear light, of sub-frames that are centred on the sharp frame, with added noise."""
        per_side = int(rng.integers(blur.sub_frames[0], blur.sub_frames[1] + 1)) // 2
        fractions = np.arange(-per_side, per_side + 1) / (2 * per_side + 1)
        # Camera shake follows a slightly curved stroke.
        headings = rng.uniform(0, 2 * np.pi) + rng.normal(0, 1) * fractions
        shakes = rng.uniform(*blur.shake) * fractions[:, None] * np.stack([np.cos(headings), np.sin(headings)], 1)
        times = time + fractions * rng.uniform(*blur.exposure)
        sub_frames = (self.sharp(sub_time, _translation(shake)) for sub_time, shake in zip(times, shakes, strict=True))
        light = sum(cv2.LUT(frame, _TO_LINEAR_LIGHT) for frame in sub_frames) / len(fractions)
        noise = rng.uniform(*blur.noise) * rng.standard_normal((*self._size, 3), np.float32)
        return (255 * (light ** (1 / _GAMMA) + noise).clip(0, 1)).round().astype(np.uint8)

    def flow(self, time: int, other: int) -> np.ndarray:
        """Returns the flow (H, W, 2) from frame `time` to frame `other`, without motion within the background video."""
        pixels = np.moveaxis(np.indices(self._size, np.float32)[::-1], 0, -1)

        def layer_flow(layer: _Layer) -> np.ndarray:
            return apply_homography(pixels, np.linalg.inv(layer.pose(other)) @ layer.pose(time)) - pixels

        flow = layer_flow(self._background)
        for layer in self._objects:
            covered = self._warp(layer, time)[..., 3:] > 127
            np.copyto(flow, layer_flow(layer), where=covered)
        return flow

    def _warp(
        self, layer: _Layer, time: float, view: np.ndarray = _IDENTITY, border: int = cv2.BORDER_CONSTANT
    ) -> np.ndarray:
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        return cv2.warpPerspective(layer.image(time), layer.pose(time) @ view, self._size[::-1], None, flags, border)


def background_frames(reel: SourceVideo, start: int, factor: float) -> Callable[[int], np.ndarray]:
    """Returns a function from a time after `start`, clamped to the video, to that frame scaled by `factor`."""

    def frame_at(time: int) -> np.ndarray:
        index = min(max(start + time, 0), reel.length - 1)
        return rescale(reel.frame(index), factor)

    return frame_at
