"""Synthetic images and videos of textured shapes with exact labels, which let a recipe run without a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np


class _Shape(NamedTuple):
    """An outline with radius 1 + lobe_depth * cos(lobes * angle), and the mean colour of its instances."""

    lobes: int
    lobe_depth: float
    colour: tuple[int, int, int]

    def radii(self, radius: float) -> np.ndarray:
        """Returns the outline's distance from its centre at each of the `_ANGLES`."""
        return radius * (1 + self.lobe_depth * np.cos(self.lobes * _ANGLES))


_LOOK_ALIKE_PROBABILITY = 0.5
_MIN_CONTRAST = 70
_GRID = (2, 3)  # The objects of a video start in different cells, so that its first frame shows them all.
MAX_OBJECTS = _GRID[0] * _GRID[1]
_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
_SHAPES = {
    "disc": _Shape(0, 0.0, (210, 50, 50)),
    "peanut": _Shape(2, 0.45, (220, 190, 60)),
    "trefoil": _Shape(3, 0.4, (50, 190, 70)),
    "cross": _Shape(4, 0.4, (50, 90, 220)),
    "star": _Shape(6, 0.4, (200, 70, 210)),
}
SHAPES = list(_SHAPES)
CLASSES = [f"{pattern} {shape}" for shape in SHAPES for pattern in ("plain", "striped")]


def texture(
    rng: np.random.Generator, side: int, cells: int, contrast: float, colour: np.ndarray | None = None
) -> np.ndarray:
    """Returns RGB uint8 (side, side, 3): smooth noise around a mean colour, by default a random one.

    The noise is drawn on a grid of `cells` by `cells`, with `contrast` as its standard deviation.
    """
    if colour is None:
        colour = rng.uniform(30, 225, 3)
    coarse = colour + contrast * rng.standard_normal((cells, cells, 3))
    return cv2.resize(coarse.clip(0, 255).astype(np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)


def _fill_outline(side: int, radii: np.ndarray, rotation: float = 0.0, centre: np.ndarray | None = None) -> np.ndarray:
    """Returns uint8 (side, side), with 255 inside the outline that has these radii at the `_ANGLES`."""
    directions = np.stack([np.cos(_ANGLES + rotation), np.sin(_ANGLES + rotation)], axis=1)
    outline = (side / 2 if centre is None else centre) + radii[:, None] * directions
    return cv2.fillPoly(np.zeros((side, side), np.uint8), [outline.round().astype(np.int32)], (255,))


def blob_mask(rng: np.random.Generator, radius: float) -> np.ndarray:
    """Returns a square uint8 mask, with 255 inside a random smooth outline of about that radius."""
    lobes = np.arange(2, 5)[:, None]
    amplitudes = rng.uniform(0, 0.16, (3, 1))
    phases = rng.uniform(0, 7, (3, 1))
    radii = radius * (1 + (amplitudes * np.cos(lobes * _ANGLES + phases)).sum(0))
    return _fill_outline(int(3.2 * radius), radii)


def _blob_sprite(rng: np.random.Generator, radius: float) -> np.ndarray:
    """Returns a textured blob as a square RGBA uint8 image."""
    alpha = blob_mask(rng, radius)
    cells = int(rng.integers(4, 10))
    return np.dstack([texture(rng, len(alpha), cells, 22), alpha])


def shape_sprite(rng: np.random.Generator, side: int, shape_name: str) -> np.ndarray:
    """Returns RGBA uint8 (side, side, 4): one of the `SHAPES`, at a random rotation."""
    shape = _SHAPES[shape_name]
    alpha = _fill_outline(side, shape.radii(0.34 * side), rng.uniform(0, 2 * np.pi))
    return np.dstack([texture(rng, side, 6, 25, rng.normal(shape.colour, 30)), alpha])


def classification_image(rng: np.random.Generator, side: int, label: int, dark: bool = False) -> np.ndarray:
    """Returns RGB uint8 (side, side, 3): one object of `CLASSES[label]`, on a random or a `dark` background."""
    shape_index, striped = divmod(label, 2)
    shape = _SHAPES[SHAPES[shape_index]]
    canvas_side = 2 * side  # Supersampling antialiases the edges.
    background = texture(rng, canvas_side, 5, 20)
    surface = texture(rng, canvas_side, 4, 15, rng.normal(shape.colour, 30))
    while np.abs(surface.mean((0, 1)) - background.mean((0, 1))).max() < _MIN_CONTRAST:
        background = texture(rng, canvas_side, 5, 20)
    if dark:
        background //= 8
    if striped:
        stripe_normal = rng.dirichlet([1, 1]) ** 0.5 * [1, rng.choice([-1, 1])]
        distance = np.tensordot(stripe_normal, np.indices((canvas_side, canvas_side)), 1)
        surface[distance % (canvas_side / 7) < canvas_side / 14] //= 3
    radii = shape.radii(rng.uniform(0.25, 0.32) * canvas_side)
    rotation = rng.uniform(0, 2 * np.pi)
    centre = rng.uniform(0.42, 0.58, 2) * canvas_side
    canvas = cv2.copyTo(surface, _fill_outline(canvas_side, radii, rotation, centre), background)
    return cv2.resize(canvas, (side, side), interpolation=cv2.INTER_AREA)


def detection_image(rng: np.random.Generator, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns RGB uint8 (side, side, 3) with one to four objects, their boxes (N, 4) and their labels (N,).

    Boxes are x1, y1, x2, y2, and labels are indices into `SHAPES`.
    """
    image = texture(rng, side, 8, 20, rng.uniform(80, 170, 3))
    labels = rng.integers(len(SHAPES), size=rng.integers(1, 5))
    boxes = []
    for label, quadrant in zip(labels, rng.permutation(4), strict=False):
        shape = _SHAPES[SHAPES[label]]
        radii = shape.radii(rng.uniform(0.08, 0.18) * side)
        centre = (np.array(divmod(quadrant, 2)) + rng.uniform(0.3, 0.7, 2)) * side / 2
        mask = _fill_outline(side, radii, rng.uniform(0, 2 * np.pi), centre)
        cv2.copyTo(texture(rng, side, 12, 15, rng.normal(shape.colour, 30)), mask, image)
        left, top, width, height = cv2.boundingRect(mask)
        boxes.append((left, top, left + width, top + height))
    return image, np.array(boxes, float), labels


def collage(rng: np.random.Generator, side: int) -> np.ndarray:
    """Returns RGB uint8 (side, side, 3): overlapping polygons of all sizes, with edges at every scale like a photo."""
    image = texture(rng, side, 8, 40)
    count = side**2 // 100
    radii = side / 80 / rng.uniform(0.003, 1, (count, 1, 1)) ** 0.5
    radii = np.sort(radii, axis=0)[::-1]  # Large polygons are drawn first, so that they do not hide the small ones.
    outlines = rng.uniform(0, side, (count, 1, 2)) + radii * rng.normal(0, 1, (count, 4, 2))
    colours = rng.uniform(40, 215, (count, 1)) + rng.normal(0, 25, (count, 3))
    for outline, colour in zip(outlines.astype(np.int32), colours.tolist(), strict=True):
        cv2.fillPoly(image, [outline], colour, cv2.LINE_AA)
    shading = texture(rng, side, side // 12, 30)
    return cv2.addWeighted(image, 0.7, shading, 0.3, 0)


@dataclass(frozen=True)
class _Layer:
    """A sprite whose centre moves in a straight line and bounces between `low` and `high`. Vectors are (x, y)."""

    sprite: np.ndarray
    start: np.ndarray
    velocity: np.ndarray
    low: np.ndarray
    high: np.ndarray
    angle: float = 0.0  # The rotation at time 0, in degrees.
    spin: float = 0.0  # Degrees per frame.

    def draw(self, time: int, size: tuple[int, int]) -> np.ndarray:
        """Returns the sprite where it is at `time`, on a canvas of that height and width."""
        span = self.high - self.low
        centre = self.high - np.abs((self.start + time * self.velocity - self.low) % (2 * span) - span)
        sprite_centre = len(self.sprite) / 2
        affine = cv2.getRotationMatrix2D((sprite_centre, sprite_centre), self.angle + time * self.spin, 1)
        affine[:, 2] += centre - sprite_centre
        return cv2.warpAffine(self.sprite, affine, size[::-1])


class Scene:
    """A video of blobs that move, rotate and occlude each other over a moving background, determined by its seed.

    An object may be an exact copy of another, so that appearance alone does not tell them apart.
    """

    def __init__(self, seed: Sequence[int], size: tuple[int, int], objects: tuple[int, int]):
        """Draws a scene of `size` (height, width), with a number of objects in the inclusive range `objects`."""
        rng = np.random.default_rng(seed)
        self.size = size
        extent = np.array(size[::-1], float)
        short_side = min(size)
        low, high = 0.1 * extent, 0.9 * extent
        background = texture(rng, 2 * max(size), 14, 26)
        self._background = _Layer(background, extent / 2, rng.normal(0, 0.012 * short_side, 2), low, high)

        self._objects: list[_Layer] = []
        cells = rng.permutation(MAX_OBJECTS)
        object_count = rng.integers(objects[0], objects[1] + 1)
        for cell in cells[:object_count]:
            if self._objects and rng.random() < _LOOK_ALIKE_PROBABILITY:
                sprite = self._objects[-1].sprite
            else:
                sprite = _blob_sprite(rng, rng.uniform(0.13, 0.19) * short_side)
            start = (np.array(divmod(cell, _GRID[0])) + rng.uniform(0.35, 0.65, 2)) / _GRID[::-1] * extent
            heading = rng.uniform(0, 2 * np.pi)
            speed = rng.uniform(0.02, 0.04) * short_side
            velocity = speed * np.array([np.cos(heading), np.sin(heading)])
            layer = _Layer(sprite, start, velocity, low, high, angle=rng.uniform(0, 360), spin=rng.normal(0, 3))
            self._objects.append(layer)

    def render(self, time: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the frame, RGB uint8 (H, W, 3), and its labels (H, W). Higher labels occlude lower ones."""
        frame = self._background.draw(time, self.size)
        labels = np.zeros(self.size, np.uint8)
        for label, layer in enumerate(self._objects, 1):
            rgba = layer.draw(time, self.size)
            covered = rgba[..., 3] > 127
            cv2.copyTo(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), covered.view(np.uint8), frame)
            labels[covered] = label
        return frame, labels
