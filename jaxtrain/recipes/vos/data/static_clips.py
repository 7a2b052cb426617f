"""Synthetic clips from a single image, whose frames are random affine transforms and crops of it."""

import cv2
import numpy as np
from PIL import Image

from jaxtrain.data import colour
from jaxtrain.recipes.vos.data.clips import (
    PADDING_COLOUR,
    Clip,
    ClipSettings,
    random_colour_jitter,
    random_greyscale_and_blur,
    select_objects,
)

_CROP_ATTEMPTS = 10
_MIN_ASPECT, _MAX_ASPECT = 3 / 4, 4 / 3


def _random_affine(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Applies one random flip, shear, rotation, scaling and translation, about the centre, to an image and its mask."""
    size = np.array(mask.shape[::-1])
    flip = np.diag([-1 if rng.random() < 0.3 else 1, 1])
    shear = np.array([[1, np.tan(np.radians(rng.uniform(-10, 10)))], [0, 1]])
    degrees = rng.uniform(-20, 20)
    scale = rng.uniform(0.9, 1.1)
    translation = np.round(rng.uniform(-0.1, 0.1, 2) * size)
    linear = cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2] @ shear @ flip
    centre = (size - 1) / 2
    affine = np.column_stack([linear, centre + translation - linear @ centre])
    return (
        cv2.warpAffine(image, affine, size.tolist(), flags=cv2.INTER_CUBIC, borderValue=PADDING_COLOUR),
        cv2.warpAffine(mask, affine, size.tolist(), flags=cv2.INTER_NEAREST),
    )


def _random_crop(size: tuple[int, ...], rng: np.random.Generator) -> tuple[slice, slice]:
    """Returns the rows and columns of a nearly square crop of at least 80% of the area, like `RandomResizedCrop`.

    If a few attempts find none that fits, it returns the largest central crop with an allowed aspect ratio.
    """
    height, width = size
    for _ in range(_CROP_ATTEMPTS):
        area = rng.uniform(0.8, 1) * height * width
        aspect = np.exp(rng.uniform(*np.log([_MIN_ASPECT, _MAX_ASPECT])))
        crop_height = round((area / aspect) ** 0.5)
        crop_width = round((area * aspect) ** 0.5)
        if 0 < crop_height <= height and 0 < crop_width <= width:
            top, left = rng.integers([height - crop_height + 1, width - crop_width + 1])
            break
    else:
        crop_height = min(height, round(width / _MIN_ASPECT))
        crop_width = min(width, round(height * _MAX_ASPECT))
        top = (height - crop_height) // 2
        left = (width - crop_width) // 2
    return slice(top, top + crop_height), slice(left, left + crop_width)


def _augment_frame(
    image: np.ndarray, mask: np.ndarray, rng: np.random.Generator, settings: ClipSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Applies colour augmentation, and resizes a random crop to a square of side `data.crop`."""
    if settings.augmentation == "v2":
        image = random_colour_jitter(image, rng)
    else:
        image = colour.jitter(image, rng, brightness=0.1, contrast=0.1, saturation=0.1, hue=0.03)
    crop = _random_crop(mask.shape, rng)
    size = (settings.crop, settings.crop)
    # Pillow antialiases when it scales down, and OpenCV does not.
    image = np.asarray(Image.fromarray(image[crop]).resize(size, Image.Resampling.BICUBIC))
    if settings.augmentation == "v2":
        image = random_greyscale_and_blur(image, rng)
    return image, cv2.resize(mask[crop], size, interpolation=cv2.INTER_NEAREST_EXACT)


def static_clip(
    image: np.ndarray, mask: np.ndarray, length: int, rng: np.random.Generator, settings: ClipSettings, max_objects: int
) -> Clip:
    """Returns a square clip of side `data.crop`, from an image (H, W, 3) and its labels (H, W)."""
    if rng.random() < 0.5:
        image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
    frames, labels = [], []
    for time in range(length):
        frame, frame_labels = (image, mask) if time == 0 else _random_affine(image, mask, rng)
        frame, frame_labels = _augment_frame(frame, frame_labels, rng, settings)
        frames.append(frame)
        labels.append(frame_labels)
    return select_objects(np.stack(frames), np.stack(labels), rng, min_pixels=0, max_objects=max_objects)
