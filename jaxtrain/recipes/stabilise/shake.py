"""A steady shot, and the same shot through a camera that shakes."""

import math
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict
from scipy.signal import lfilter

from jaxtrain.data.motion.reels import Reel
from jaxtrain.data.motion.shots import Shot, backdrop_of, homography, transformed


def random_views(rng: np.random.Generator, shake: ConfigDict, size: Sequence[int], frames: int) -> list[np.ndarray]:
    """Homographies from shaky pixels to steady ones. Each of their numbers is first-order autoregressive noise."""
    radius, kept = math.hypot(*size) / 2, rng.uniform(*shake.correlation)
    at_corner = radius * np.array([np.radians(shake.turn), shake.zoom, shake.tilt, shake.tilt])
    deviations = rng.uniform(*shake.strength) * np.concatenate([shake.shift * np.array(size[::-1]), at_corner])
    noise = rng.standard_normal((frames, 6))
    noise[1:] *= np.sqrt(1 - kept**2)
    return [homography(moves, size) for moves in deviations * lfilter([1], [1, -kept], noise, axis=0)]


def plays_on(data: ConfigDict, reel: Reel) -> bool:
    return data.steady and reel.length > 1


class ShakyShot:
    """Times run from 0 to `frames`. Motion is as fast at any `size`, as a share of the frame."""

    def __init__(
        self,
        rng: np.random.Generator,
        data: ConfigDict,
        reels: Sequence[Reel],
        place: tuple[int, int],
        size: Sequence[int],
        frames: int,
    ):
        reel, start = reels[place[0]], place[1]
        factor = rng.uniform(*data.scale) * np.divide(size, reel.frame(start).shape[:2]).max()
        motion = ConfigDict(data.motion.to_dict() | {"speed": [x * size[1] / data.size[1] for x in data.motion.speed]})
        self.has_exact_flow = not plays_on(data, reel)
        self.steady = Shot(rng, backdrop_of(reel, start, factor), reels, size, motion, int(plays_on(data, reel)))
        self._views = random_views(rng, data.shake, size, frames)
        self._points = rng.random((data.matches, 2)) * np.subtract(size[::-1], 1)

    def shaky(self, time: int) -> np.ndarray:
        return self.steady.sharp(time, self._views[time])

    def matches(self, time: int) -> np.ndarray:
        """(N, 4) in pixels: a shaky point, and then the steady one."""
        return np.hstack([transformed(self._points, np.linalg.inv(self._views[time])), self._points])
