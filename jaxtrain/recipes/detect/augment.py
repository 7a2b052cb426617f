"""Augmentations of an image together with its boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

_PAD_VALUE = 114
_MIXUP_BETA = 32
_HUE_PERIOD = 180  # OpenCV's 8-bit hue counts in steps of two degrees.


@dataclass(frozen=True)
class AugmentSettings:
    """The keys of the config's `augment` section that apply to single examples."""

    mosaic: float
    nine_tiles: float
    mixup: float
    translate: float
    scale: float
    rotation: float
    shear: float
    perspective: float
    hsv: tuple[float, float, float]
    flip: float
    vertical_flip: float


class Sample(NamedTuple):
    image: np.ndarray  # RGB uint8 (H, W, 3).
    boxes: np.ndarray  # (N, 4) as x1, y1, x2, y2.
    labels: np.ndarray  # (N,).

    @property
    def width_and_height(self) -> np.ndarray:
        return np.array(self.image.shape[1::-1])


def resize_long_side(image: np.ndarray, side: int) -> np.ndarray:
    """Resizes an image so that its long side is `side`, keeping its aspect ratio."""
    height, width = image.shape[:2]
    long_side = max(height, width)
    return cv2.resize(image, [max(1, length * side // long_side) for length in (width, height)])


def pad_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Pads an image with grey at the bottom and the right."""
    padding = ((0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0))
    return np.pad(image, padding, constant_values=_PAD_VALUE)


def mosaic(tiles: Sequence[Sample], side: int, rng: np.random.Generator) -> Sample:
    """Pastes four or nine tiles, none larger than `side`, onto a square canvas of twice that side."""
    tile_sizes = np.array([tile.width_and_height for tile in tiles])
    if len(tiles) == 4:
        meeting_point = rng.integers(side // 2, 3 * side // 2, 2)
        origins = meeting_point - tile_sizes * [(1, 1), (0, 1), (1, 0), (0, 0)]
    else:
        origins = _nine_tile_origins(tile_sizes) + side - rng.integers(side, size=2)

    canvas = np.full((2 * side, 2 * side, 3), _PAD_VALUE, np.uint8)
    boxes = []
    for tile, origin in zip(tiles, origins, strict=True):
        on_canvas = np.clip([origin, origin + tile.width_and_height], 0, 2 * side)
        (left, top), (right, bottom) = on_canvas
        (x1, y1), (x2, y2) = (on_canvas - origin).clip(0)
        canvas[top:bottom, left:right] = tile.image[y1:y2, x1:x2]
        boxes.append(tile.boxes + np.tile(origin, 2))
    labels = np.concatenate([tile.labels for tile in tiles])
    return Sample(canvas, np.concatenate(boxes).clip(0, 2 * side), labels)


def _nine_tile_origins(tile_sizes: np.ndarray) -> np.ndarray:
    """Returns the top left corners (9, 2) of a central tile, and of eight that go clockwise round it from above."""
    w, h = tile_sizes.T
    lefts = (0, 0, w[1], w[0], w[0], w[0] - w[5], w[0] - w[5] - w[6], -w[7], -w[8])
    tops = (0, -h[1], -h[2], 0, h[3], h[0], h[0], h[0] - h[7], h[0] - h[7] - h[8])
    return np.transpose([lefts, tops])


def random_perspective(
    sample: Sample, output_size: Sequence[int], settings: AugmentSettings, rng: np.random.Generator
) -> Sample:
    """Warps a sample at random into an image of that width and height. Each box becomes the hull of its corners."""
    matrix = _random_homography(sample.width_and_height, output_size, settings, rng)
    border = (_PAD_VALUE,) * 3
    if settings.perspective:
        image = cv2.warpPerspective(sample.image, matrix, output_size, borderValue=border)
    else:
        image = cv2.warpAffine(sample.image, matrix[:2], output_size, borderValue=border)
    corners = sample.boxes[:, [(0, 1), (2, 1), (0, 3), (2, 3)]]
    homogeneous = corners @ matrix[:, :2].T + matrix[:, 2]
    corners = (homogeneous[..., :2] / homogeneous[..., 2:]).clip(0, output_size)
    return Sample(image, np.hstack([corners.min(1), corners.max(1)]), sample.labels)


def _random_homography(
    input_size: np.ndarray, output_size: Sequence[int], settings: AugmentSettings, rng: np.random.Generator
) -> np.ndarray:
    """Returns a matrix (3, 3) between images of those widths and heights."""
    centring = np.eye(3)
    centring[:2, 2] = -input_size / 2

    perspective = np.eye(3)
    perspective[2, :2] = rng.uniform(-settings.perspective, settings.perspective, 2)

    # The second number of each pair is unused. It is still drawn so that saved runs resume with the same examples.
    degrees = rng.uniform(-settings.rotation, settings.rotation, 2)[0]
    scale = 1 + rng.uniform(-settings.scale, settings.scale, 2)[0]
    rotation = np.eye(3)
    rotation[:2] = cv2.getRotationMatrix2D((0, 0), degrees, scale)

    shear = np.eye(3)
    shear[0, 1], shear[1, 0] = np.tan(np.radians(rng.uniform(-settings.shear, settings.shear, 2)))

    translation = np.eye(3)
    translation[:2, 2] = (0.5 + rng.uniform(-settings.translate, settings.translate, 2)) * output_size
    return translation @ shear @ rotation @ perspective @ centring


def mixup(first: Sample, second: Sample, rng: np.random.Generator) -> Sample:
    """Blends two images of one size. The boxes of both keep their full weight."""
    weight = rng.beta(_MIXUP_BETA, _MIXUP_BETA)
    image = cv2.addWeighted(first.image, weight, second.image, 1 - weight, 0)
    return Sample(image, np.concatenate([first.boxes, second.boxes]), np.concatenate([first.labels, second.labels]))


def jitter_hsv(image: np.ndarray, limits: Sequence[float], rng: np.random.Generator) -> np.ndarray:
    """Multiplies hue, saturation and value each by a random factor from 1 - limit to 1 + limit."""
    if not any(limits):
        return image
    gains = 1 + rng.uniform(-1, 1, 3) * limits
    lookup_table = np.arange(256)[:, None, None] * gains
    lookup_table[..., 0] %= _HUE_PERIOD
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), lookup_table.clip(0, 255).astype(np.uint8))
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def flip_horizontally(sample: Sample) -> Sample:
    width = sample.width_and_height[0]
    boxes = sample.boxes.copy()
    boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    return Sample(sample.image[:, ::-1], boxes, sample.labels)


def flip_vertically(sample: Sample) -> Sample:
    height = sample.width_and_height[1]
    boxes = sample.boxes.copy()
    boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
    return Sample(sample.image[::-1], boxes, sample.labels)
