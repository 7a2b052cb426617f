"""What happens to an example on its way to the network. A config lists them as `name` or `name=number`."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from jaxtrain.config.code import load_function
from jaxtrain.data import colour
from jaxtrain.errors import UsageError


class Example(NamedTuple):
    image: np.ndarray  # RGB uint8 (H, W, 3).
    target: np.ndarray


# (example, random numbers, the side that the network takes, optionally a number) -> example
Transform = Callable[..., Example]


def _resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    shrinks = height < image.shape[0]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def _window(example: Example, size: int, corner: Callable[[np.ndarray], np.ndarray]) -> Example:
    top, left = corner(np.maximum(np.array(example.image.shape[:2]) - size, 0))
    return example._replace(image=example.image[top : top + size, left : left + size].copy())


def resize(example: Example, rng: np.random.Generator, size: int, factor: float = 1.0) -> Example:
    """The short edge to `factor` times the size. Beyond 8 times as long, the long edge is squeezed."""
    shape = np.array(example.image.shape[:2])
    sides = np.round(np.minimum(shape / shape.min(), 8) * size * factor).astype(int).clip(1)
    return example._replace(image=_resized(example.image, *sides.tolist()))


def centre_crop(example: Example, rng: np.random.Generator, size: int) -> Example:
    return _window(example, size, lambda room: room // 2)


def random_crop(example: Example, rng: np.random.Generator, size: int, padding: float = 0.125) -> Example:
    """After padding each side with black, by a share of the size."""
    margin = round(padding * size)
    image = cv2.copyMakeBorder(example.image, margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    return _window(example._replace(image=image), size, lambda room: rng.integers(room + 1))


def random_resized_crop(example: Example, rng: np.random.Generator, size: int, least_area: float = 0.08) -> Example:
    """A part of at least that share of the area, with sides from 3:4 to 4:3 where they fit."""
    shape, stretch = np.array(example.image.shape[:2]), (4 / 3) ** (rng.uniform(-1, 1) * np.array([0.5, -0.5]))
    sides = np.round(np.sqrt(rng.uniform(least_area, 1) * shape.prod()) * stretch).astype(int).clip(1, shape)
    top, left = rng.integers(shape - sides + 1)
    return example._replace(image=_resized(example.image[top : top + sides[0], left : left + sides[1]], size, size))


def flip(example: Example, rng: np.random.Generator, size: int, chance: float = 0.5) -> Example:
    return example._replace(image=cv2.flip(example.image, 1)) if rng.random() < chance else example


def jitter(example: Example, rng: np.random.Generator, size: int, amount: float = 0.4) -> Example:
    """Of brightness, contrast and saturation."""
    return example._replace(image=colour.jitter(example.image, rng, amount, amount, amount, hue=0))


_BUILT_IN = {x.__name__: x for x in (resize, centre_crop, random_crop, random_resized_crop, flip, jitter)}


def _parsed(key: str, entry: str, size: int) -> Transform:
    name, _, text = entry.partition("=")
    function = load_function(f"transform in {key}", name, _BUILT_IN)
    try:
        numbers = [float(text)] if text else []
        inspect.signature(function).bind(None, None, size, *numbers)
        if not all(0 <= number <= 8 for number in numbers) and name in _BUILT_IN:
            raise ValueError("the number must be from 0 to 8")
    except (TypeError, ValueError) as error:
        raise UsageError(f"{key} has {entry!r}, which that transform cannot take: {error}.") from error
    return lambda example, rng: function(example, rng, size, *numbers)


def pipeline(key: str, entries: Sequence[str], size: int) -> Transform:
    """The transforms in turn, as a function of an example and random numbers."""
    steps = [_parsed(key, entry, size) for entry in entries]

    def transformed(example: Example, rng: np.random.Generator) -> Example:
        for step in steps:
            example = step(example, rng)
        return example

    return transformed
