"""Turns one image record into a sample: resized, augmented, and with the camera's intrinsics kept in step."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from jaxtrain.config.settings import settings_from
from jaxtrain.data.colour import jitter
from jaxtrain.data.masks import VOID
from jaxtrain.recipes.segdepth.layouts import ImageRecord


@dataclass(frozen=True)
class SampleSettings:
    """The keys of the config's `data` section that a sample depends on."""

    size: tuple[int, int]
    crop: tuple[int, int]
    flip: float
    jitter: float
    focal: float
    pyramid_scales: int  # `loss.mono.scales`

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(cls, config.data, pyramid_scales=config.loss.mono.scales)


class SampleContents(NamedTuple):
    """What a sample holds besides its image."""

    labels: bool
    neighbours: bool
    disparity: Callable[[np.ndarray], np.ndarray] | None  # Returns the stored disparity of a resized image.


@dataclass(frozen=True)
class _Augmentation:
    """One sample's crop, flip and colour jitter, which all of its frames and maps share."""

    size: tuple[int, int]
    top: int = 0
    left: int = 0
    flipped: bool = False
    colour_rng: np.random.Generator | None = None

    @classmethod
    def draw(cls, settings: SampleSettings, rng: np.random.Generator) -> Self:
        flipped = rng.random() < settings.flip
        top, left = rng.integers(np.subtract(settings.size, settings.crop) + 1)
        colour_rng = rng.spawn(1)[0] if rng.random() < settings.jitter else None
        return cls(settings.crop, top, left, flipped, colour_rng)

    def crop_and_flip(self, array: np.ndarray) -> np.ndarray:
        height, width = self.size
        crop = array[self.top : self.top + height, self.left : self.left + width]
        return np.ascontiguousarray(crop[:, ::-1] if self.flipped else crop)

    def adjust_camera(self, camera: np.ndarray) -> np.ndarray:
        """Returns the intrinsics (3, 3) with the principal point moved by the crop and the flip."""
        camera = camera.copy()
        camera[:2, 2] -= self.left, self.top
        if self.flipped:
            camera[0, 2] = self.size[1] - 1 - camera[0, 2]
        return camera

    def jitter_colours(self, image: np.ndarray) -> np.ndarray:
        if self.colour_rng is None:
            return image
        # Each frame gets a copy of the generator, and so the same jitter.
        return jitter(image, deepcopy(self.colour_rng), 0.2, 0.2, 0.2, 0.1)


def make_sample(
    settings: SampleSettings, record: ImageRecord, contents: SampleContents, rng: np.random.Generator | None = None
) -> dict[str, Any]:
    """Returns a sample, which is augmented if `rng` is given. Images and maps are uint8.

    It holds `image` (H, W, 3), the networks' input, and what `contents` asks for:
      labels: `labels` (H, W) and `is_labelled`. An unlabelled image's labels are all VOID.
      neighbours: `neighbours` (2, H, W, 3), the previous and the next frame. For the depth loss, `plain_neighbours`
        and the image's `pyramid` have no colour jitter, and `camera` (3, 3) holds the intrinsics.
      disparity: `disparity` (H, W), the stored one.
    """
    original = record.read_frame(0)
    resized = resize_image(original, settings.size)
    augmentation = _Augmentation(settings.size) if rng is None else _Augmentation.draw(settings, rng)
    image = augmentation.crop_and_flip(resized)

    sample: dict[str, Any] = {"image": augmentation.jitter_colours(image)}
    if contents.labels:
        sample["labels"] = augmentation.crop_and_flip(_read_resized_labels(record, settings.size))
        sample["is_labelled"] = np.array(record.read_labels is not None)
    if contents.neighbours:
        resized_neighbours = [resize_image(record.read_frame(offset), settings.size) for offset in (-1, 1)]
        neighbours = [augmentation.crop_and_flip(frame) for frame in resized_neighbours]
        sample["neighbours"] = np.stack([augmentation.jitter_colours(frame) for frame in neighbours])
        sample["plain_neighbours"] = np.stack(neighbours)
        sample["camera"] = augmentation.adjust_camera(_camera_matrix(settings, record, original.shape))
        sample["pyramid"] = _image_pyramid(image, settings.pyramid_scales)
    if contents.disparity:
        sample["disparity"] = augmentation.crop_and_flip(contents.disparity(resized))
    return sample


def resize_image(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    height, width = size
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS))


def resize_labels(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return cv2.resize(labels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _read_resized_labels(record: ImageRecord, size: Sequence[int]) -> np.ndarray:
    if record.read_labels is None:
        return np.full(size, VOID, np.uint8)
    return resize_labels(record.read_labels(), size)


def _image_pyramid(image: np.ndarray, scales: int) -> list[np.ndarray]:
    """Returns the image at the sizes of the decoder's first `scales` stages."""
    height, width = image.shape[:2]
    return [resize_image(image, (math.ceil(height / 2**scale), math.ceil(width / 2**scale))) for scale in range(scales)]


def _camera_matrix(settings: SampleSettings, record: ImageRecord, original_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the intrinsics (3, 3) of the resized image. An unknown camera is centred, and has square pixels."""
    if record.intrinsics:
        fx, fy, cx, cy = record.intrinsics
    else:
        fx = settings.focal
        fy = settings.focal * original_shape[1] / original_shape[0]
        cx = cy = 0.5
    height, width = settings.size
    return np.array([[fx * width, 0, cx * width - 0.5], [0, fy * height, cy * height - 0.5], [0, 0, 1]], np.float32)
