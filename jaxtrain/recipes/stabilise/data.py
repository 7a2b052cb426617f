"""Samples to train on, and whole videos to steady."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.footage import open_footage
from jaxtrain.data.images import File, read_frame
from jaxtrain.data.motion.reels import Reel, Starts, list_reels, long_enough
from jaxtrain.data.ragged import filled
from jaxtrain.data.video_files import DEFAULT_RATE
from jaxtrain.errors import UsageError
from jaxtrain.recipes.stabilise.layouts import ShakyVideo, list_videos, read_flow, read_matches
from jaxtrain.recipes.stabilise.model import HISTORY
from jaxtrain.recipes.stabilise.shake import ShakyShot, plays_on
from jaxtrain.recipes.stabilise.spline import in_units
from jaxtrain.recipes.stabilise.tracking import find_flow, find_matches

# Of a sample's stable frames, from the oldest: the histories of its two times, and those times.
AGES = sorted({age + earlier for age in (*HISTORY, 0) for earlier in (0, 1)}, reverse=True)
CLIP_LENGTH = AGES[0] + 1
_BORDER = np.array([[0.1, 0.1, 0.5], [0.1, 0.1, 0.5], [0.1, 0.1, 0.0]])


class _Frames(NamedTuple):
    stable: list[np.ndarray]
    shaky: list[np.ndarray]
    matches: list[np.ndarray]  # In pixels.
    flow: np.ndarray | None


def resized(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA)


def _border(rng: np.random.Generator, size: Sequence[int], strength: float) -> np.ndarray:
    """(H, W): a margin like the one that the network's own outputs have."""
    half = (np.array(size[::-1]) - 1) / 2
    to_pixels = np.array([[half[0], 0, half[0]], [0, half[1], half[1]], [0, 0, 1]])
    view = to_pixels @ (np.eye(3) + strength * _BORDER * rng.uniform(-1, 1, (3, 3))) @ np.linalg.inv(to_pixels)
    return cv2.warpPerspective(
        np.ones(size, np.float32), view, size[::-1], flags=cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    )


def _paired_matches(
    data: ConfigDict, video: ShakyVideo, time: int, shaky: np.ndarray, stable: np.ndarray
) -> np.ndarray:
    if file := video.matches.get(video.shaky[time].stem):
        return read_matches(file, data.size)
    return find_matches(shaky, stable, data.matches)


class Split(NamedTuple):
    """A split is of shaky videos, or else of pictures to shake."""

    videos: Sequence[ShakyVideo]
    reels: Sequence[Reel]


class Samples:
    """`stable` (12, H, W, 3) at the `AGES`, `border` (H, W), `flow` (H, W, 2) and `has_flow`; and for t - 1 and t:
    `shaky` (2, H, W, 3), `matches` (2, N, 4) in [-1, 1] and `matched` (2, N)."""

    def __init__(self, config: ConfigDict, split: Split):
        self._config, self._data, (self._videos, self._reels) = config, config.data, split
        self.lengths = [(video.name, len(video.stable)) for video in self._videos]
        for reel in self._reels:  # Any one frame of the others gives a clip.
            self.lengths.append((reel.name, reel.length + (0 if plays_on(config.data, reel) else CLIP_LENGTH - 1)))
        self._starts = Starts([max(0, length - CLIP_LENGTH + 1) for _, length in self.lengths])

    def __len__(self) -> int:
        return len(self._starts)

    def name(self, entry: int) -> str:
        video, start = self._starts[entry]
        return f"{self.lengths[video][0]} from frame {start}"

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        data, place = self._data, self._starts[entry]
        stable, shaky, matches, flow = self._paired(*place) if self._videos else self._synthetic(rng, place)
        if flow is None and self._config.loss.weights.temporal and not self._config.flow.weights:
            flow = find_flow(*stable[-2:])
        matches = [in_units(rng.permutation(x)[: data.matches], data.size) for x in matches]
        return {
            "stable": np.stack(stable),
            "shaky": np.stack(shaky),
            "border": _border(rng, data.size, data.border),
            "flow": np.zeros((*data.size, 2), np.float32) if flow is None else flow,
            "has_flow": np.array(flow is not None),
            "matches": np.stack([filled(x, data.matches) for x in matches], dtype=np.float32),
            "matched": np.stack([np.arange(data.matches) < len(x) for x in matches]),
        }

    def _synthetic(self, rng: np.random.Generator, place: tuple[int, int]) -> _Frames:
        shot, now = ShakyShot(rng, self._data, self._reels, place, self._data.size, CLIP_LENGTH), CLIP_LENGTH - 1
        stable, times = [shot.steady.sharp(now - age) for age in AGES], (now - 1, now)
        flow = shot.steady.flow(*times) if shot.has_exact_flow else None
        return _Frames(stable, [*map(shot.shaky, times)], [*map(shot.matches, times)], flow)

    def _paired(self, index: int, start: int) -> _Frames:
        def read(file: File) -> np.ndarray:
            return resized(read_frame(file), self._data.size)

        video, now = self._videos[index], start + CLIP_LENGTH - 1
        stable, shaky = [read(video.stable[now - age]) for age in AGES], [*map(read, video.shaky[now - 1 : now + 1])]
        matches = list(map(partial(_paired_matches, self._data, video), (now - 1, now), shaky, stable[-2:]))
        file = video.flow.get(video.shaky[now].stem)
        return _Frames(stable, shaky, matches, read_flow(file, self._data.size) if file else None)


def open_split(data: ConfigDict, split: str) -> Split:
    videos = list_videos(data, split)
    return Split(videos, [] if videos else list_reels(data, split))


def training_source(config: ConfigDict) -> Samples:
    split = open_split(config.data, "train")
    if split.videos and not split.videos[0].stable:
        raise UsageError(
            f"data.root={config.data.root} has shaky videos and no stable ones, so it serves --mode=eval only. "
            "To train on its frames as photographs, give the folder of the videos themselves."
        )
    long_enough((samples := Samples(config, split)).lengths, CLIP_LENGTH)
    return samples


class Video(NamedTuple):
    name: str
    # Each shaky frame at its own size, with its matches (N, 4) in [-1, 1].
    frames: Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]
    rate: Fraction = DEFAULT_RATE


def whole_videos(config: ConfigDict, split: Split) -> list[Video]:
    if split.videos:
        return [Video(x.name, partial(_read, config.data, x), open_footage(x.path).rate) for x in split.videos]
    return [Video(f"clip{n:03d}", partial(_shaken, config, split.reels, n)) for n in range(config.test.clips)]


def _read(data: ConfigDict, video: ShakyVideo) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for time, frame in enumerate(open_footage(video.path).frames):
        matches = np.zeros((0, 4))
        if video.stable:
            pair = (resized(x, data.size) for x in (frame, read_frame(video.stable[time])))
            matches = _paired_matches(data, video, time, *pair)
        yield frame, in_units(matches, data.size)


def _shaken(config: ConfigDict, reels: Sequence[Reel], number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    test = config.test
    shot = ShakyShot(
        np.random.default_rng(number), config.data, reels, (number % len(reels), 0), test.size, test.frames
    )
    for time in range(test.frames):
        yield shot.shaky(time), in_units(shot.matches(time), test.size)
