"""Preprocessing and augmentation of labelled images. A config lists each transform as `name` or `name=number`.

A transform is a function `(example, rng, size[, number]) -> example`, where `size` is the side of the network's input.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from jaxtrain.config.code import load_function
from jaxtrain.data import colour
from jaxtrain.errors import UsageError

_MAX_ASPECT_RATIO = 8
_MAX_ARGUMENT = 8


class Example(NamedTuple):
    image: np.ndarray  # RGB uint8 (H, W, 3).
    target: np.ndarray


Pipeline = Callable[[Example, np.random.Generator], Example]


def _resize_image(image: np.ndarray, height: int, width: int, enlarging: int = cv2.INTER_LINEAR) -> np.ndarray:
    shrinks = height < image.shape[0]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if shrinks else enlarging)


def _max_crop_offsets(image: np.ndarray, size: int) -> np.ndarray:
    return np.maximum(np.array(image.shape[:2]) - size, 0)


def _crop(image: np.ndarray, top: int, left: int, size: int) -> np.ndarray:
    return image[top : top + size, left : left + size].copy()


def resize(
    example: Example, rng: np.random.Generator, size: int, factor: float = 1.0, *, enlarging: int = cv2.INTER_LINEAR
) -> Example:
    """Scales the short side to `factor * size`. An aspect ratio above 8 is squeezed to 8."""
    shape = np.array(example.image.shape[:2])
    relative_sides = np.minimum(shape / shape.min(), _MAX_ASPECT_RATIO)
    height, width = np.round(relative_sides * size * factor).astype(int).clip(1).tolist()
    return example._replace(image=_resize_image(example.image, height, width, enlarging))


def centre_crop(example: Example, rng: np.random.Generator, size: int) -> Example:
    top, left = _max_crop_offsets(example.image, size) // 2
    return example._replace(image=_crop(example.image, top, left, size))


def random_crop(example: Example, rng: np.random.Generator, size: int, padding: float = 0.125) -> Example:
    """Pads each edge with `padding * size` black pixels, and takes a random crop."""
    margin = round(padding * size)
    padded = cv2.copyMakeBorder(example.image, margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    top, left = rng.integers(_max_crop_offsets(padded, size) + 1)
    return example._replace(image=_crop(padded, top, left, size))


def random_resized_crop(example: Example, rng: np.random.Generator, size: int, min_area: float = 0.08) -> Example:
    """Resizes a random crop that has at least `min_area` of the area and, if it fits, an aspect from 3:4 to 4:3."""
    shape = np.array(example.image.shape[:2])
    stretch = (4 / 3) ** (rng.uniform(-1, 1) * np.array([0.5, -0.5]))
    area = rng.uniform(min_area, 1) * shape.prod()
    sides = np.round(np.sqrt(area) * stretch).astype(int).clip(1, shape)
    top, left = rng.integers(shape - sides + 1)
    crop = example.image[top : top + sides[0], left : left + sides[1]]
    return example._replace(image=_resize_image(crop, size, size))


def flip(example: Example, rng: np.random.Generator, size: int, probability: float = 0.5) -> Example:
    """Flips the image horizontally at random."""
    return example._replace(image=cv2.flip(example.image, 1)) if rng.random() < probability else example


def jitter(example: Example, rng: np.random.Generator, size: int, amount: float = 0.4) -> Example:
    """Scales brightness, contrast and saturation by random factors within 1 ± `amount`."""
    return example._replace(image=colour.jitter(example.image, rng, amount, amount, amount, hue=0))


_BUILT_IN: dict[str, Callable[..., Example]] = {
    "resize": resize,
    "resize_bicubic": partial(resize, enlarging=cv2.INTER_CUBIC),
    "centre_crop": centre_crop,
    "random_crop": random_crop,
    "random_resized_crop": random_resized_crop,
    "flip": flip,
    "jitter": jitter,
}


def _parse_transform(key: str, entry: str, size: int) -> Pipeline:
    name, _, argument = entry.partition("=")
    transform = load_function(f"transform in {key}", name, _BUILT_IN)
    try:
        numbers = [float(argument)] if argument else []
        inspect.signature(transform).bind(None, None, size, *numbers)
        if name in _BUILT_IN and not all(0 <= number <= _MAX_ARGUMENT for number in numbers):
            raise ValueError(f"the number must be from 0 to {_MAX_ARGUMENT}")
    except (TypeError, ValueError) as error:
        raise UsageError(f"{key} has {entry!r}, which that transform cannot take: {error}.") from error
    return lambda example, rng: transform(example, rng, size, *numbers)


def make_pipeline(key: str, entries: Sequence[str], size: int) -> Pipeline:
    """Returns a function that applies the listed transforms in order. Error messages name the config `key`."""
    transforms = [_parse_transform(key, entry, size) for entry in entries]

    def apply(example: Example, rng: np.random.Generator) -> Example:
        for transform in transforms:
            example = transform(example, rng)
        return example

    return apply
