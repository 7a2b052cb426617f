"""SAM 2.1's training clips: a few frames and objects of a video, augmented and squeezed to a square."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from jaxtrain.config.settings import settings_from
from jaxtrain.data import colour
from jaxtrain.data.masks import VOID, object_ids
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.data.clips import Clip, merge, reflect, select_objects
from jaxtrain.recipes.vos.data.videos import DataSet, Video
from jaxtrain.recipes.vos.sizes import resize_smoothly

_FILL = (123, 116, 103)
_START_ATTEMPTS = 20


@dataclass(frozen=True)
class ClipSettings:
    """The config's `augment` section, and the keys of `data` that say what a clip is."""

    image_size: int
    clip_length: int
    max_gap: int
    max_objects: int
    repeats: int
    reverse: float
    flip: float
    rotation: float
    shear: float
    zoom: tuple[float, float]
    clip_jitter: tuple[float, float, float]
    greyscale: float
    frame_jitter: tuple[float, float, float]
    merge: float

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(cls, {**config.data, **config.augment}, image_size=config.model.image_size)


class ClipSource:
    """Examples of `frames` uint8 (T, S, S, 3), `labels` uint8 (T, S, S) and `object_count`."""

    def __init__(self, sets: Sequence[DataSet], settings: ClipSettings):
        self._sets, self._settings = sets, settings
        self._ends = np.cumsum([len(data_set.videos) for data_set in sets])

    def __len__(self) -> int:
        return int(self._ends[-1]) * self._settings.repeats

    def name(self, entry: int) -> str:
        return self._video(entry).name

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        clip = self._clip(self._video(entry), rng)
        if rng.random() < self._settings.merge:
            above = self._clip(self._video(int(rng.integers(len(self)))), rng)
            clip = merge(clip, above, rng, 0, self._settings.max_objects)
        return {"frames": clip.frames, "labels": clip.labels, "object_count": np.int32(clip.object_count)}

    def _video(self, entry: int) -> Video:
        position = entry % int(self._ends[-1])
        which = int(np.searchsorted(self._ends, position, side="right"))
        videos = self._sets[which].videos
        return videos[position - int(self._ends[which]) + len(videos)]

    def _clip(self, video: Video, rng: np.random.Generator) -> Clip:
        settings = self._settings
        times = _draw_times(video, rng, settings)
        first_mask = video.mask(times[0])
        objects = rng.permutation(object_ids(first_mask))[: settings.max_objects].tolist()
        warps = [_draw_warp(first_mask, objects, rng, settings)] * len(times)
        if len(video.labelled) == 1:  # A lone labelled frame is moved, since it has no motion of its own.
            warps[1:] = [_draw_warp(first_mask, objects, rng, settings) for _ in times[1:]]
        if rng.random() < settings.flip:
            warps = [_mirrored(warp, first_mask.shape[1]) for warp in warps]

        size = (settings.image_size, settings.image_size)
        frames = [_warp_frame(video.frame(time), warp, size) for time, warp in zip(times, warps, strict=True)]
        labels = [_warp_labels(video.mask(time), objects, warp, size) for time, warp in zip(times, warps, strict=True)]
        return select_objects(_recolour(frames, rng, settings), np.stack(labels), rng, 0, settings.max_objects)


def _draw_times(video: Video, rng: np.random.Generator, settings: ClipSettings) -> list[int]:
    """Returns labelled frames in order, the first of which shows an object. A short video plays back and forth."""
    order = video.labelled[::-1] if rng.random() < settings.reverse else video.labelled
    offsets = np.cumsum([0, *rng.integers(1, settings.max_gap + 1, settings.clip_length - 1)])
    starts = [*rng.integers(max(1, len(order) - offsets[-1]), size=_START_ATTEMPTS), *rng.permutation(len(order))]
    for start in starts:
        if object_ids(video.mask(order[start])):
            return [order[position] for position in reflect(start + offsets, len(order))]
    raise UsageError(f"No mask of {video.name} shows an object.")


def _draw_warp(mask: np.ndarray, objects: list[int], rng: np.random.Generator, settings: ClipSettings) -> np.ndarray:
    """Returns an affine map (2, 3) that turns, shears and zooms about the centre, or none if an object would leave."""
    centre = (np.array(mask.shape[::-1]) - 1) / 2
    shear = np.array([[1, np.tan(np.radians(rng.uniform(-1, 1) * settings.shear))], [0, 1]])
    turn = cv2.getRotationMatrix2D((0, 0), rng.uniform(-1, 1) * settings.rotation, rng.uniform(*settings.zoom))
    linear = turn[:, :2] @ shear
    warp = np.column_stack([linear, centre - linear @ centre])
    remaining = object_ids(cv2.warpAffine(mask, warp, mask.shape[::-1], flags=cv2.INTER_NEAREST))
    return warp if set(objects) <= set(remaining) else np.eye(2, 3)


def _mirrored(warp: np.ndarray, width: int) -> np.ndarray:
    return np.array([[-1, 0, width - 1], [0, 1, 0]]) @ np.vstack([warp, [0, 0, 1]])


def _warp_frame(frame: np.ndarray, warp: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    warped = cv2.warpAffine(frame, warp, frame.shape[1::-1], flags=cv2.INTER_LINEAR, borderValue=_FILL)
    return np.asarray(Image.fromarray(warped).resize(size, Image.Resampling.BILINEAR))


def _warp_labels(mask: np.ndarray, objects: list[int], warp: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Keeps only the given objects and void, each resized smoothly and rounded."""
    warped, labels = cv2.warpAffine(mask, warp, mask.shape[::-1], flags=cv2.INTER_NEAREST), np.zeros(size, np.uint8)
    for label in (VOID, *objects):
        if (region := warped == label).any():
            labels[resize_smoothly(region, size) > 0.5] = label
    return labels


def _recolour(frames: list[np.ndarray], rng: np.random.Generator, settings: ClipSettings) -> np.ndarray:
    """Jitters the clip's colours as a whole, with its frames stacked into one image, and then each frame's."""
    whole = colour.jitter(np.concatenate(frames), rng, *settings.clip_jitter, hue=0)
    if rng.random() < settings.greyscale:
        whole = colour.greyscale(whole)
    return np.stack(
        [colour.jitter(frame, rng, *settings.frame_jitter, hue=0) for frame in np.split(whole, len(frames))]
    )
