"""Sampling training clips from a video, and augmenting them."""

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

PADDING_COLOUR = (124, 116, 104)  # The mean colour of ImageNet, which is 0 after normalisation.
_MIN_REFERENCE_PIXELS = 200  # A reference frame should have more pixels than this that are not background.
_REFERENCE_ATTEMPTS = 20
_CLIP_ATTEMPTS = 5
_CROP_ATTEMPTS = 10


@dataclass(frozen=True)
class ClipSettings:
    """The keys of the config's `data` section that say how training clips are sampled and augmented."""

    clip_length: int
    reference_frames: int  # The number of frames at the start of a clip whose labels the network is given.
    max_gap: int
    youtube_max_gap: int
    short_edge: int
    scale: tuple[float, float]
    crop: int
    zoom: float
    drift: float
    min_object_pixels: int
    augmentation: str
    merge: float
    merge_clips: int
    merge_same_video: float
    repeats: int
    is_static: bool  # Whether every labelled frame is treated as a separate static image.

    @classmethod
    def from_config(cls, data: ConfigDict) -> Self:
        static = is_static(data)
        reference_frames = 2 if data.enable_prev_frame and not static else 1
        return settings_from(
            cls, data, reference_frames=reference_frames, youtube_max_gap=data.youtube.max_gap, is_static=static
        )


class Clip(NamedTuple):
    frames: np.ndarray  # RGB uint8 (T, H, W, 3).
    labels: np.ndarray  # uint8 (T, H, W), holding 0 for the background, 1..object_count, and void.
    object_count: int


def reflect(positions: np.ndarray, length: int) -> np.ndarray:
    """Reflects positions past the end back into 0..length - 1, without repeating the end."""
    last = length - 1
    if last == 0:
        return np.zeros_like(positions)
    return last - np.abs(positions % (2 * last) - last)


def sample_times(
    video: Video, rng: np.random.Generator, length: int, max_gap: int, extra_reference: bool = False
) -> list[int]:
    """Returns `length` labelled frames at random gaps, forwards or backwards in time.

    It tries a few times to find a clip whose first frame shows all of its objects. With `extra_reference`, a further
    frame from elsewhere in the video is put first.
    """
    labelled = video.labelled[::-1] if rng.random() < 0.5 else video.labelled

    def draw_reference() -> int:
        for position in rng.integers(len(labelled), size=_REFERENCE_ATTEMPTS):
            if np.count_nonzero(video.mask(labelled[position])) > _MIN_REFERENCE_PIXELS:
                return position
        return 0

    for _ in range(_CLIP_ATTEMPTS):
        reference = draw_reference()
        offsets = np.cumsum([0, *rng.integers(1, max_gap + 1, length - 1)])
        if extra_reference:
            positions = rng.integers(max(1, len(labelled) - offsets[-1])) + offsets
            for _ in range(_CLIP_ATTEMPTS):
                # A reference frame from within the clip would give away the labels that are to be predicted.
                if positions[0] < reference <= positions[-1]:
                    reference = draw_reference()
            positions = np.array([reference, *positions])
        else:
            positions = reference + offsets
        times = [labelled[position] for position in reflect(positions, len(labelled))]
        first_objects, *later_objects = (set(object_ids(video.mask(time))) for time in times)
        if all(objects <= first_objects for objects in later_objects):
            break
    return times


def select_objects(
    frames: np.ndarray, labels: np.ndarray, rng: np.random.Generator, min_pixels: int, max_objects: int
) -> Clip:
    """Keeps up to `max_objects` objects that are large enough in the first frame, and renumbers them from 1.

    The other objects become background.
    """
    selected = _large_objects(labels[0], min_pixels)
    if len(selected) > max_objects:
        selected = np.sort(rng.choice(selected, max_objects, replace=False))
    new_labels = np.zeros(256, np.uint8)
    new_labels[selected] = np.arange(1, len(selected) + 1)
    new_labels[VOID] = VOID
    return Clip(frames, new_labels[labels], len(selected))


def _large_objects(labels: np.ndarray, min_pixels: int) -> np.ndarray:
    """Returns the ids of the objects that have more than `min_pixels` pixels."""
    areas = np.bincount(labels.ravel(), minlength=256)
    return np.flatnonzero(areas[1:VOID] > min_pixels) + 1


class _ResizedCrop(NamedTuple):
    """A crop of a resized image, which is computed without resizing the rest. All fields are (y, x)."""

    step: np.ndarray  # The number of source pixels for each resized pixel.
    corner: np.ndarray  # The crop's top left corner in the resized image.
    size: np.ndarray

    def moved(self, zoom: float, shift: np.ndarray) -> Self:
        """Returns the crop after a zoom about its centre, and a shift (y, x) in its own pixels."""
        corner = (self.corner + self.size / 2) * zoom - self.size / 2 + shift
        return self._replace(step=self.step / zoom, corner=corner)

    def apply_to_frame(self, frame: np.ndarray) -> np.ndarray:
        step_y, step_x = self.step
        top, left = (self.corner + 0.5) * self.step - 0.5
        to_source = np.array([[step_x, 0, left], [0, step_y, top]])
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(frame, to_source, self.size[::-1].tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def apply_to_mask(self, mask: np.ndarray) -> np.ndarray:
        def source_indices(axis: int) -> np.ndarray:
            indices = ((self.corner[axis] + np.arange(self.size[axis])) * self.step[axis]).astype(int)
            return indices.clip(0, mask.shape[axis] - 1)

        return mask[source_indices(0)][:, source_indices(1)]


def _draw_crop(mask: np.ndarray, rng: np.random.Generator, settings: ClipSettings) -> _ResizedCrop:
    """Draws a scale, and then tries a few times to find a crop that holds a large enough object."""
    shape = np.array(mask.shape)
    resized_shape = np.round(shape * rng.uniform(*settings.scale) * settings.short_edge / shape.min())
    resized_shape = np.maximum(1, resized_shape).astype(int)
    size = np.minimum(resized_shape, settings.crop)
    for _ in range(_CROP_ATTEMPTS):
        crop = _ResizedCrop(step=shape / resized_shape, corner=rng.integers(resized_shape - size + 1), size=size)
        if len(_large_objects(crop.apply_to_mask(mask), settings.min_object_pixels)):
            break
    return crop


def _move_camera(
    crop: _ResizedCrop, frames: int, rng: np.random.Generator, settings: ClipSettings
) -> list[_ResizedCrop]:
    """Returns each frame's crop, which zooms and drifts steadily from the first."""
    if settings.zoom == 1 and not settings.drift:
        return [crop] * frames
    zoom = settings.zoom ** rng.uniform(-1, 1)
    shift = settings.drift * settings.crop * rng.uniform(-1, 1, 2)
    return [crop.moved(zoom**progress, shift * progress) for progress in np.linspace(0, 1, frames)]


def random_colour_jitter(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies the colour jitter of `data.augmentation=v2`."""
    if rng.random() < 0.8:
        return colour.jitter(frame, rng, brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1)
    return frame


def random_greyscale_and_blur(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies the two steps of `data.augmentation=v2` that follow its colour jitter."""
    if rng.random() < 0.2:
        frame = colour.greyscale(frame)
    if rng.random() < 0.3:
        frame = colour.blur(frame, sigma=rng.uniform(0.1, 2))
    return frame


def video_clip(
    video: Video, times: Sequence[int], rng: np.random.Generator, settings: ClipSettings, max_objects: int
) -> Clip:
    """Returns the frames at `times`, augmented, and cropped or padded to a square of side `data.crop`.

    The scale, the crop, its motion and the flip are drawn once for the clip, and the colours for each frame.
    """
    crop = _draw_crop(video.mask(times[0]), rng, settings)
    mirrored = rng.random() < 0.5
    padding = settings.crop - crop.size
    top, left = rng.integers(padding + 1)
    bottom, right = padding - (top, left)

    def flip_and_pad(image: np.ndarray, fill: Sequence[int]) -> np.ndarray:
        if mirrored:
            image = cv2.flip(image, 1)
        return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=fill)

    views = list(zip(times, _move_camera(crop, len(times), rng, settings), strict=True))
    frames = [view.apply_to_frame(video.frame(time)) for time, view in views]
    if settings.augmentation == "v2":
        frames = [random_greyscale_and_blur(random_colour_jitter(frame, rng), rng) for frame in frames]
    frames = [flip_and_pad(frame, PADDING_COLOUR) for frame in frames]
    labels = [flip_and_pad(view.apply_to_mask(video.mask(time)), [0]) for time, view in views]
    return select_objects(np.stack(frames), np.stack(labels), rng, settings.min_object_pixels, max_objects)


def merge(below: Clip, above: Clip, rng: np.random.Generator, min_pixels: int, max_objects: int) -> Clip:
    """Pastes the objects of one clip over another, frame by frame (copy-paste augmentation)."""
    pasted = (above.labels > 0) & (above.labels != VOID)
    frames = np.where(pasted[..., None], above.frames, below.frames)
    labels = np.where(pasted, above.labels + np.uint8(below.object_count), below.labels)
    return select_objects(frames, labels, rng, min_pixels, max_objects)
