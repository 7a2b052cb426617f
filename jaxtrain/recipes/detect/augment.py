"""Augmentations that move an image's boxes with it."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

FILL = 114
_MIXUP_BETA = 32


class Sample(NamedTuple):
    image: np.ndarray  # RGB uint8 (H, W, 3).
    boxes: np.ndarray  # (N, 4) as x1, y1, x2, y2.
    labels: np.ndarray  # (N,).

    @property
    def extent(self) -> np.ndarray:
        """Width and height."""
        return np.array(self.image.shape[1::-1])


def fitted(image: np.ndarray, side: int) -> np.ndarray:
    """With that long side."""
    return cv2.resize(image, [max(1, length * side // max(image.shape[:2])) for length in image.shape[1::-1]])


def padded(image: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.pad(image, ((0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)), constant_values=FILL)


def mosaic(tiles: Sequence[Sample], side: int, rng: np.random.Generator) -> Sample:
    """Four or nine tiles of at most that side, on a canvas of twice it."""
    extents = np.array([tile.extent for tile in tiles])
    if len(tiles) == 4:
        corners = rng.integers(side // 2, 3 * side // 2, 2) - extents * [(1, 1), (0, 1), (1, 0), (0, 0)]
    else:
        corners = _round_the_first(extents) + side - rng.integers(side, size=2)
    canvas, boxes = np.full((2 * side, 2 * side, 3), FILL, np.uint8), []
    for tile, corner in zip(tiles, corners, strict=True):
        (left, top), (right, bottom) = ends = np.clip([corner, corner + tile.extent], 0, 2 * side)
        (x1, y1), (x2, y2) = (ends - corner).clip(0)
        canvas[top:bottom, left:right] = tile.image[y1:y2, x1:x2]
        boxes.append(tile.boxes + np.tile(corner, 2))
    return Sample(canvas, np.concatenate(boxes).clip(0, 2 * side), np.concatenate([tile.labels for tile in tiles]))


def _round_the_first(extents: np.ndarray) -> np.ndarray:
    """(9, 2): the top left corners of tiles that go clockwise round the first, from above it."""
    w, h = extents.T
    lefts = (0, 0, w[1], w[0], w[0], w[0] - w[5], w[0] - w[5] - w[6], -w[7], -w[8])
    tops = (0, -h[1], -h[2], 0, h[3], h[0], h[0], h[0] - h[7], h[0] - h[7] - h[8])
    return np.transpose([lefts, tops])


def warped(sample: Sample, extent: Sequence[int], settings: ConfigDict, rng: np.random.Generator) -> Sample:
    """Into that width and height. A box becomes the hull of its corners."""

    def within(limit: float, count: int = 2) -> np.ndarray:
        return rng.uniform(-limit, limit, count)

    centre, tilt, turn, shear, place = np.tile(np.eye(3), (5, 1, 1))
    centre[:2, 2], tilt[2, :2] = -sample.extent / 2, within(settings.perspective)
    turn[:2] = cv2.getRotationMatrix2D((0, 0), within(settings.rotation)[0], 1 + within(settings.scale)[0])
    shear[[0, 1], [1, 0]] = np.tan(np.radians(within(settings.shear)))
    place[:2, 2] = (0.5 + within(settings.translate)) * extent
    matrix, size = place @ shear @ turn @ tilt @ centre, list(map(int, extent))
    if settings.perspective:
        image = cv2.warpPerspective(sample.image, matrix, size, borderValue=(FILL,) * 3)
    else:
        image = cv2.warpAffine(sample.image, matrix[:2], size, borderValue=(FILL,) * 3)
    corners = sample.boxes[:, [(0, 1), (2, 1), (0, 3), (2, 3)]] @ matrix[:, :2].T + matrix[:, 2]
    points = (corners[..., :2] / corners[..., 2:]).clip(0, extent)
    return Sample(image, np.hstack([points.min(1), points.max(1)]), sample.labels)


def mixed(first: Sample, second: Sample, rng: np.random.Generator) -> Sample:
    """Both keep their boxes at full weight."""
    share = rng.beta(_MIXUP_BETA, _MIXUP_BETA)
    image = cv2.addWeighted(first.image, share, second.image, 1 - share, 0)
    return Sample(image, np.concatenate([first.boxes, second.boxes]), np.concatenate([first.labels, second.labels]))


def recoloured(image: np.ndarray, limits: Sequence[float], rng: np.random.Generator) -> np.ndarray:
    """Hue, saturation and value each times 1 plus up to its limit."""
    if not any(limits):
        return image
    table = np.arange(256)[:, None, None] * (1 + rng.uniform(-1, 1, 3) * limits)
    table[..., 0] %= 180
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table.clip(0, 255).astype(np.uint8))
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def mirrored(sample: Sample) -> Sample:
    boxes = sample.boxes.copy()
    boxes[:, [0, 2]] = sample.extent[0] - boxes[:, [2, 0]]
    return Sample(sample.image[:, ::-1], boxes, sample.labels)
