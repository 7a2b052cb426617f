"""A camera that moves over a picture while cut-outs move in front of it. Its flow is exact, and time is continuous."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import scaled
from jaxtrain.data.motion.reels import Reel
from jaxtrain.data.scenes import blob

_GAMMA = 2.2
_LINEAR = (np.arange(256, dtype=np.float32) / 255) ** _GAMMA
_SHARES = np.array([1, 1, 0.25, 0.15, 0.04, 0.04])  # Of the speed, for each number of a `homography`.
_UNMOVED = np.eye(3)


def homography(moves: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """(3, 3) on x, y, 1. The six moves (x, y, turn, zoom and two tilts) are the pixels by which each moves a corner."""
    turn, zoom, *tilts = moves[2:] / (radius := math.hypot(*size) / 2)
    cos, sin = np.exp(zoom) * np.cos(turn), np.exp(zoom) * np.sin(turn)
    middle = (np.array(size[::-1]) - 1) / 2
    centred = np.array([[cos, -sin, moves[0]], [sin, cos, moves[1]], [*np.divide(tilts, radius), 1]])
    return _translation(middle) @ centred @ _translation(-middle)


def _translation(offset: np.ndarray) -> np.ndarray:
    return np.array([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1]])


def transformed(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """(..., 2) as x, y."""
    return cv2.perspectiveTransform(points.reshape(1, -1, 2).astype(np.float32), matrix).reshape(points.shape)


class _Layer(NamedTuple):
    picture: Callable[[float], np.ndarray]  # By time. A cut-out has an alpha channel.
    pose: Callable[[float], np.ndarray]  # By time, the homography from the frame into the picture.


def _swinging(
    rng: np.random.Generator, motion: ConfigDict, size: Sequence[int], offset: np.ndarray
) -> Callable[[float], np.ndarray]:
    """A smooth path round the place where the frame's corner lies at `offset` in the picture."""
    frequencies, phases = 2 * np.pi / rng.uniform(motion.period[0], motion.period[1], 6), rng.uniform(0, 2 * np.pi, 6)
    reach = np.minimum(rng.uniform(*motion.speed) * _SHARES / frequencies, _SHARES * math.hypot(*size))
    return lambda time: _translation(offset) @ homography(reach * np.sin(frequencies * time + phases), size)


def _cut_out(rng: np.random.Generator, picture: np.ndarray, radius: float) -> np.ndarray:
    inside = blob(rng, max(radius, 2))
    picture = scaled(picture, max(1, (len(inside) + 1) / min(picture.shape[:2])))
    top, left = rng.integers(np.subtract(picture.shape[:2], len(inside)) + 1)
    return np.dstack([picture[top : top + len(inside), left : left + len(inside)], inside])


class Shot:
    """Frames are RGB uint8 (H, W, 3)."""

    def __init__(
        self,
        rng: np.random.Generator,
        backdrop: Callable[[int], np.ndarray],
        others: Sequence[Reel],
        size: Sequence[int],
        motion: ConfigDict,
        stride: int = 0,
    ):
        """The backdrop advances by `stride` of its frames in each of the shot's. Cut-outs come from the `others`."""
        self._size, extent, backdrop = tuple(size), np.array(size[::-1]), cache(backdrop)
        offset = rng.random(2) * (backdrop(0).shape[1::-1] - extent)
        self._layers = [_Layer(lambda time: backdrop(round(time * stride)), _swinging(rng, motion, size, offset))]
        for _ in range(rng.integers(motion.objects[0], motion.objects[1] + 1)):
            reel = others[int(rng.integers(len(others)))]
            piece = _cut_out(rng, reel.frame(int(rng.integers(reel.length))), rng.uniform(0.1, 0.3) * min(size))
            pose = _swinging(rng, motion, size, len(piece) / 2 - rng.random(2) * extent)
            self._layers.append(_Layer(lambda time, piece=piece: piece, pose))  # type: ignore[misc]

    def sharp(self, time: float, view: np.ndarray = _UNMOVED) -> np.ndarray:
        """`view` leads from the pixels of a camera that is held otherwise to those of this one."""
        frame = self._drawn(self._layers[0], time, view, cv2.BORDER_REFLECT_101)
        for layer in self._layers[1:]:
            drawn = self._drawn(layer, time, view)
            alpha = drawn[..., 3] / np.float32(255)
            frame = cv2.blendLinear(cv2.cvtColor(drawn, cv2.COLOR_RGBA2RGB), frame, alpha, 1 - alpha)
        return frame

    def blurry(self, time: int, rng: np.random.Generator, blur: ConfigDict) -> np.ndarray:
        """The mean, in linear light, of sub-frames of which the middle one is the sharp frame."""
        half = int(rng.integers(blur.sub_frames[0], blur.sub_frames[1] + 1)) // 2
        shares = np.arange(-half, half + 1) / (2 * half + 1)
        heading = rng.uniform(0, 2 * np.pi) + rng.normal(0, 1) * shares  # The hand's jolt is a slightly bent stroke.
        jolts = rng.uniform(*blur.shake) * shares[:, None] * np.stack([np.cos(heading), np.sin(heading)], 1)
        frames = map(self.sharp, time + shares * rng.uniform(*blur.exposure), map(_translation, jolts))
        light = sum(cv2.LUT(frame, _LINEAR) for frame in frames) / len(shares)
        noise = rng.uniform(*blur.noise) * rng.standard_normal((*self._size, 3), np.float32)
        return (255 * (light ** (1 / _GAMMA) + noise).clip(0, 1)).round().astype(np.uint8)

    def flow(self, time: int, other: int) -> np.ndarray:
        """(H, W, 2): where each pixel of one frame is in another, but for what moves within the backdrop."""
        pixels = np.moveaxis(np.indices(self._size, np.float32)[::-1], 0, -1)
        flow = np.zeros_like(pixels)
        for depth, layer in enumerate(self._layers):
            shown = self._drawn(layer, time)[..., 3:] > 127 if depth else True
            moved = transformed(pixels, np.linalg.inv(layer.pose(other)) @ layer.pose(time))
            np.copyto(flow, moved - pixels, where=shown)
        return flow

    def _drawn(
        self, layer: _Layer, time: float, view: np.ndarray = _UNMOVED, border: int = cv2.BORDER_CONSTANT
    ) -> np.ndarray:
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        return cv2.warpPerspective(layer.picture(time), layer.pose(time) @ view, self._size[::-1], None, flags, border)


def backdrop_of(reel: Reel, start: int, factor: float) -> Callable[[int], np.ndarray]:
    """The frames from `start` on, scaled. Beyond the reel's ends they stand still."""
    return lambda time: scaled(reel.frame(min(max(start + time, 0), reel.length - 1)), factor)
