"""Training samples. Each covers two consecutive times, t - 1 and t, with the stable history of both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.images import File, read_frame
from jaxtrain.data.motion.reels import ClipStarts, SourceVideo, check_video_lengths, list_source_videos
from jaxtrain.data.ragged import pad_batch
from jaxtrain.errors import UsageError
from jaxtrain.recipes.stabilise.layouts import ShakyVideo, list_videos, read_flow, read_matches
from jaxtrain.recipes.stabilise.model import HISTORY
from jaxtrain.recipes.stabilise.shake import ShakyShot, ShotSettings
from jaxtrain.recipes.stabilise.spline import normalise_matches
from jaxtrain.recipes.stabilise.tracking import find_flow, find_matches

# How many frames before t each of a sample's stable frames lies, oldest first. The last two are the targets.
STABLE_AGES = sorted({age + delay for age in (*HISTORY, 0) for delay in (0, 1)}, reverse=True)
CLIP_LENGTH = STABLE_AGES[0] + 1
# How far each entry of the margin's homography may stray from the identity, in coordinates from -1 to 1.
_BORDER_RANGES = np.array([[0.1, 0.1, 0.5], [0.1, 0.1, 0.5], [0.1, 0.1, 0.0]])


@dataclass(frozen=True)
class SampleSettings:
    """What a sample depends on. Most of it is from the config's `data` section."""

    size: tuple[int, int]
    matches: int
    border: float
    shot: ShotSettings
    estimate_missing_flow: bool  # True if the loss needs flow, and has no flow network to estimate it with.

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.data,
            shot=settings_from(ShotSettings, config.data),
            estimate_missing_flow=bool(config.loss.weights.temporal) and not config.flow.weights,
        )


class Split(NamedTuple):
    """A split holds either real shaky videos, or pictures and videos to shake synthetically."""

    videos: Sequence[ShakyVideo]
    reels: Sequence[SourceVideo]


class _RawSample(NamedTuple):
    stable: list[np.ndarray]
    shaky: list[np.ndarray]
    matches: list[np.ndarray]  # (N, 4) in pixels, for each of the two times.
    flow: np.ndarray | None


class Samples:
    """A split's samples, one for each frame where a clip of `CLIP_LENGTH` frames can start.

    An example holds:
      stable: uint8 (12, H, W, 3), the stable frames at `STABLE_AGES`.
      shaky: uint8 (2, H, W, 3), the shaky frames at t - 1 and t.
      border: (H, W), a mask that gives the history a black margin.
      flow: (H, W, 2), the stable video's flow from t - 1 to t, or zeros if `has_flow` is false.
      matches: (2, N, 4) in [-1, 1], each a shaky point and then its stable point.
      matched: bool (2, N), false where `matches` is padding.
    """

    def __init__(self, settings: SampleSettings, split: Split):
        self._settings = settings
        self._videos = split.videos
        self._reels = split.reels
        self.lengths = [(video.name, len(video.stable)) for video in split.videos]
        for reel in split.reels:
            # A reel that does not play gives a whole clip from any single frame.
            padding = 0 if settings.shot.plays(reel) else CLIP_LENGTH - 1
            self.lengths.append((reel.name, reel.length + padding))
        self._starts = ClipStarts([max(0, length - CLIP_LENGTH + 1) for _, length in self.lengths])

    def __len__(self) -> int:
        return len(self._starts)

    def name(self, entry: int) -> str:
        video_index, start = self._starts[entry]
        video_name, _ = self.lengths[video_index]
        return f"{video_name} from frame {start}"

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        settings = self._settings
        video_index, start = self._starts[entry]
        if self._videos:
            stable, shaky, matches, flow = self._read(self._videos[video_index], start)
        else:
            stable, shaky, matches, flow = self._render(rng, video_index, start)
        if flow is None and settings.estimate_missing_flow:
            flow = find_flow(stable[-2], stable[-1])
        matches = [normalise_matches(rng.permutation(rows)[: settings.matches], settings.size) for rows in matches]
        return {
            "stable": np.stack(stable),
            "shaky": np.stack(shaky),
            "border": _random_border_mask(rng, settings.size, settings.border),
            "flow": np.zeros((*settings.size, 2), np.float32) if flow is None else flow,
            "has_flow": np.array(flow is not None),
            "matches": np.stack([pad_batch(rows, settings.matches) for rows in matches], dtype=np.float32),
            "matched": np.stack([np.arange(settings.matches) < len(rows) for rows in matches]),
        }

    def _render(self, rng: np.random.Generator, reel_index: int, start: int) -> _RawSample:
        shot = ShakyShot(rng, self._settings.shot, self._reels, reel_index, start, self._settings.size, CLIP_LENGTH)
        now = CLIP_LENGTH - 1
        times = (now - 1, now)
        return _RawSample(
            stable=[shot.steady.sharp(now - age) for age in STABLE_AGES],
            shaky=[shot.shaky(time) for time in times],
            matches=[shot.matches(time) for time in times],
            flow=shot.steady.flow(*times) if shot.has_exact_flow else None,
        )

    def _read(self, video: ShakyVideo, start: int) -> _RawSample:
        size = self._settings.size

        def read(file: File) -> np.ndarray:
            return resize_frame(read_frame(file), size)

        now = start + CLIP_LENGTH - 1
        times = (now - 1, now)
        stable = [read(video.stable[now - age]) for age in STABLE_AGES]
        shaky = [read(video.shaky[time]) for time in times]
        matches = [
            read_or_find_matches(self._settings, video, time, shaky_frame, stable_frame)
            for time, shaky_frame, stable_frame in zip(times, shaky, stable[-2:], strict=True)
        ]
        flow_file = video.flow_files.get(video.shaky[now].stem)
        flow = read_flow(flow_file, size) if flow_file else None
        return _RawSample(stable, shaky, matches, flow)


def open_split(data: ConfigDict, split: str) -> Split:
    if videos := list_videos(data, split):
        return Split(videos, reels=[])
    return Split(videos=[], reels=list_source_videos(data, split))


def training_source(config: ConfigDict) -> Samples:
    split = open_split(config.data, "train")
    if split.videos and not split.videos[0].stable:
        raise UsageError(
            f"data.root={config.data.root} has shaky videos and no stable ones, so it serves --mode=eval only. "
            "To train on its frames as photographs, give the folder of the videos themselves."
        )
    samples = Samples(SampleSettings.from_config(config), split)
    check_video_lengths(samples.lengths, CLIP_LENGTH)  # It warns of short videos, and raises if there are no others.
    return samples


def resize_frame(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA)


def read_or_find_matches(
    settings: SampleSettings, video: ShakyVideo, time: int, shaky: np.ndarray, stable: np.ndarray
) -> np.ndarray:
    """Returns a frame's matches (N, 4) in pixels, from its file or else by tracking between the two resized frames."""
    if file := video.match_files.get(video.shaky[time].stem):
        return read_matches(file, settings.size)
    return find_matches(shaky, stable, settings.matches)


def _random_border_mask(rng: np.random.Generator, size: Sequence[int], strength: float) -> np.ndarray:
    """Returns a mask (H, W) that imitates the black margins of the network's outputs, its history at inference."""
    half_width, half_height = (np.array(size[::-1]) - 1) / 2
    to_pixels = np.array([[half_width, 0, half_width], [0, half_height, half_height], [0, 0, 1]])
    homography = np.eye(3) + strength * _BORDER_RANGES * rng.uniform(-1, 1, (3, 3))
    pixel_homography = to_pixels @ homography @ np.linalg.inv(to_pixels)
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    return cv2.warpPerspective(np.ones(size, np.float32), pixel_homography, size[::-1], flags=flags)
