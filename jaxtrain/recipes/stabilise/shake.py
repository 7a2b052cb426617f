"""Synthetic camera shake: a steady shot, and the same shot through a shaking camera."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict
from scipy.signal import lfilter

from jaxtrain.data.motion.reels import SourceVideo
from jaxtrain.data.motion.shots import Shot, apply_homography, background_frames, homography


@dataclass(frozen=True)
class ShakeSettings:
    """The config's `data.shake` section."""

    shift: float
    turn: float
    zoom: float
    tilt: float
    strength: tuple[float, float]
    correlation: tuple[float, float]


@dataclass(frozen=True)
class ShotSettings:
    """The keys of the config's `data` section that a synthetic shot depends on."""

    size: tuple[int, int]
    scale: tuple[float, float]
    steady: bool
    matches: int
    shake: ShakeSettings
    motion: ConfigDict  # `Shot` takes this section as it is.

    def plays(self, reel: SourceVideo) -> bool:
        """Returns whether a reel plays as a video under the shake. Otherwise one frame of it is held still."""
        return self.steady and reel.length > 1


class ShakyShot:
    """A shot of `length` frames, with a reel's frame `start` as its first background."""

    def __init__(
        self,
        rng: np.random.Generator,
        settings: ShotSettings,
        reels: Sequence[SourceVideo],
        reel_index: int,
        start: int,
        size: Sequence[int],
        length: int,
    ):
        reel = reels[reel_index]
        covering_scale = np.divide(size, reel.frame(start).shape[:2]).max()
        backdrop = background_frames(reel, start, rng.uniform(*settings.scale) * covering_scale)
        # Speeds are set in pixels at `data.size`. At any other size, they stay the same fraction of the frame.
        speeds = [speed * size[1] / settings.size[1] for speed in settings.motion.speed]
        motion = ConfigDict(settings.motion.to_dict() | {"speed": speeds})
        stride = 1 if settings.plays(reel) else 0

        self.has_exact_flow = stride == 0  # The motion within a real video is unknown.
        self.steady = Shot(rng, backdrop, reels, size, motion, stride)
        self._homographies = _random_shake(rng, settings.shake, size, length)
        self._steady_points = rng.random((settings.matches, 2)) * np.subtract(size[::-1], 1)

    def shaky(self, time: int) -> np.ndarray:
        """Returns the shaking camera's frame, uint8 (H, W, 3)."""
        return self.steady.sharp(time, self._homographies[time])

    def matches(self, time: int) -> np.ndarray:
        """Returns exact matches (N, 4) in pixels, each a shaky point and then its steady point."""
        shaky_points = apply_homography(self._steady_points, np.linalg.inv(self._homographies[time]))
        return np.hstack([shaky_points, self._steady_points])


def _random_shake(rng: np.random.Generator, shake: ShakeSettings, size: Sequence[int], length: int) -> list[np.ndarray]:
    """Returns each frame's homography from shaky pixels to steady ones. Its six parameters are AR(1) noise."""
    correlation = rng.uniform(*shake.correlation)
    strength = rng.uniform(*shake.strength)
    # `homography` measures each parameter by how many pixels it moves a corner of the frame.
    half_diagonal = math.hypot(*size) / 2
    shift_deviations = shake.shift * np.array(size[::-1])
    other_deviations = half_diagonal * np.array([np.radians(shake.turn), shake.zoom, shake.tilt, shake.tilt])
    deviations = strength * np.concatenate([shift_deviations, other_deviations])

    noise = rng.standard_normal((length, 6))
    noise[1:] *= np.sqrt(1 - correlation**2)  # This keeps the filtered noise at unit variance in every frame.
    trajectory = deviations * lfilter([1], [1, -correlation], noise, axis=0)
    return [homography(parameters, size) for parameters in trajectory]
