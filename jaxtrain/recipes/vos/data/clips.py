"""Training clips: which frames of a video, and their augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data import colour
from jaxtrain.data.masks import VOID, object_ids
from jaxtrain.recipes.vos.data.catalogue import is_static
from jaxtrain.recipes.vos.data.videos import Video

FILL = (124, 116, 104)  # The ImageNet mean.
_START_PIXELS, _START_ATTEMPTS, _CLIP_ATTEMPTS, _CROP_ATTEMPTS = 200, 20, 5, 10


@dataclass(frozen=True)
class ClipSettings:
    """The keys of the config's `data` section that say how training clips are sampled and augmented."""

    clip_length: int
    reference_frames: int  # How many frames of a clip come with their labels.
    max_gap: int
    youtube_max_gap: int
    short_edge: int
    scale: tuple[float, float]
    crop: int
    min_object_pixels: int
    augmentation: str
    merge: float
    merge_clips: int
    merge_same_video: float
    repeats: int
    is_static: bool  # Whether every labelled frame is an image of its own.

    @classmethod
    def from_config(cls, data: ConfigDict) -> Self:
        static = is_static(data)
        reference_frames = 2 if data.enable_prev_frame and not static else 1
        return settings_from(
            cls, data, reference_frames=reference_frames, youtube_max_gap=data.youtube.max_gap, is_static=static
        )


class Clip(NamedTuple):
    frames: np.ndarray  # RGB uint8 (T, H, W, 3).
    labels: np.ndarray  # uint8 (T, H, W): background, the objects 1..object_count, and void.
    object_count: int


def reflect(positions: np.ndarray, length: int) -> np.ndarray:
    """Folds positions past the end back into 0..length - 1, without repeating the end."""
    last = length - 1
    return last - np.abs(positions % (2 * last) - last) if last else np.zeros_like(positions)


def sample_times(
    video: Video, rng: np.random.Generator, length: int, max_gap: int, extra_reference: bool = False
) -> list[int]:
    """Labelled frames at random gaps, forwards or backwards. Where possible the first shows all objects of the rest.

    With `extra_reference`, the `length` frames follow a first one from elsewhere in the video.
    """
    order = video.labelled[::-1] if rng.random() < 0.5 else video.labelled

    def draw_reference() -> int:
        starts = rng.integers(len(order), size=_START_ATTEMPTS)
        return next((i for i in starts if np.count_nonzero(video.mask(order[i])) > _START_PIXELS), 0)

    for _ in range(_CLIP_ATTEMPTS):
        reference, offsets = draw_reference(), np.cumsum([0, *rng.integers(1, max_gap + 1, length - 1)])
        positions = reference + offsets
        if extra_reference:
            positions = rng.integers(max(1, len(order) - offsets[-1])) + offsets
            for _ in range(_CLIP_ATTEMPTS):
                if positions[0] < reference <= positions[-1]:  # It would show what is to be predicted.
                    reference = draw_reference()
            positions = np.array([reference, *positions])
        times = [order[position] for position in reflect(positions, len(order))]
        first, *later = (set(object_ids(video.mask(time))) for time in times)
        if all(objects <= first for objects in later):
            break
    return times


def keep_objects(
    frames: np.ndarray, labels: np.ndarray, rng: np.random.Generator, min_pixels: int, max_objects: int
) -> Clip:
    """Numbers from 1 the objects that are large enough in the first frame. The others become background."""
    kept = _large_objects(labels[0], min_pixels)
    if len(kept) > max_objects:
        kept = np.sort(rng.choice(kept, max_objects, replace=False))
    table = np.zeros(256, np.uint8)
    table[kept], table[VOID] = np.arange(1, len(kept) + 1), VOID
    return Clip(frames, table[labels], len(kept))


def _large_objects(labels: np.ndarray, min_pixels: int) -> np.ndarray:
    return np.flatnonzero(np.bincount(labels.ravel(), minlength=256)[1:VOID] > min_pixels) + 1


class _Window(NamedTuple):
    """A part of a rescaled image. Only that part is ever computed."""

    step: np.ndarray  # Source pixels per pixel, as (y, x), like the next two.
    corner: np.ndarray
    size: np.ndarray

    def of_frame(self, frame: np.ndarray) -> np.ndarray:
        (step_y, step_x), (y, x) = self.step, (self.corner + 0.5) * self.step - 0.5
        source = np.array([[step_x, 0, x], [0, step_y, y]])
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(frame, source, self.size[::-1].tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def of_mask(self, mask: np.ndarray) -> np.ndarray:
        rows, columns = (((first + np.arange(n)) * step).astype(int) for step, first, n in zip(*self, strict=True))
        return mask[rows][:, columns]


def _draw_window(mask: np.ndarray, rng: np.random.Generator, settings: ClipSettings) -> _Window:
    shape = np.array(mask.shape)
    scaled = np.maximum(1, np.round(shape * rng.uniform(*settings.scale) * settings.short_edge / shape.min())).astype(
        int
    )
    size = np.minimum(scaled, settings.crop)
    for _ in range(_CROP_ATTEMPTS):
        window = _Window(shape / scaled, rng.integers(scaled - size + 1), size)
        if len(_large_objects(window.of_mask(mask), settings.min_object_pixels)):
            break
    return window


def strong_jitter(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The first colour step of augmentation v2."""
    return (
        colour.jitter(frame, rng, brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1)
        if rng.random() < 0.8
        else frame
    )


def wash_out(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The other two."""
    frame = colour.greyscale(frame) if rng.random() < 0.2 else frame
    return colour.blur(frame, rng.uniform(0.1, 2)) if rng.random() < 0.3 else frame


def video_clip(
    video: Video, times: Sequence[int], rng: np.random.Generator, settings: ClipSettings, max_objects: int
) -> Clip:
    """The given frames, augmented and `data.crop` pixels square. Geometry is drawn once, colour per frame."""
    window = _draw_window(video.mask(times[0]), rng, settings)
    mirrored, spare = rng.random() < 0.5, settings.crop - window.size
    top, left = rng.integers(spare + 1)

    def placed(image: np.ndarray, fill: Sequence[int]) -> np.ndarray:
        margins = top, spare[0] - top, left, spare[1] - left
        return cv2.copyMakeBorder(cv2.flip(image, 1) if mirrored else image, *margins, cv2.BORDER_CONSTANT, value=fill)

    frames = [window.of_frame(video.frame(time)) for time in times]
    frames = [wash_out(strong_jitter(frame, rng), rng) for frame in frames] if settings.augmentation == "v2" else frames
    labels = np.stack([placed(window.of_mask(video.mask(time)), [0]) for time in times])
    return keep_objects(
        np.stack([placed(x, FILL) for x in frames]), labels, rng, settings.min_object_pixels, max_objects
    )


def merge(below: Clip, above: Clip, rng: np.random.Generator, min_pixels: int, max_objects: int) -> Clip:
    """Pastes the objects of one clip over another, frame by frame."""
    pasted = (above.labels > 0) & (above.labels != VOID)
    frames = np.where(pasted[..., None], above.frames, below.frames)
    labels = np.where(pasted, above.labels + np.uint8(below.object_count), below.labels)
    return keep_objects(frames, labels, rng, min_pixels, max_objects)
