"""Generated video: textured objects that move, turn and overlap in front of a moving background; and stills."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

_LOOK_ALIKE_CHANCE = 0.5
_LEAST_CONTRAST = 70
_GRID = (2, 3)  # Objects start in different cells, so that the first frame shows them all.
MAX_OBJECTS = _GRID[0] * _GRID[1]
_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
_SHAPES = {  # The number of lobes, their depth, and the usual colour.
    "disc": (0, 0.0, (210, 50, 50)),
    "peanut": (2, 0.45, (220, 190, 60)),
    "trefoil": (3, 0.4, (50, 190, 70)),
    "cross": (4, 0.4, (50, 90, 220)),
    "star": (6, 0.4, (200, 70, 210)),
}
SHAPES = list(_SHAPES)
CLASSES = [f"{pattern} {shape}" for shape in SHAPES for pattern in ("plain", "striped")]


def texture(
    rng: np.random.Generator, side: int, cells: int, contrast: float, colour: np.ndarray | None = None
) -> np.ndarray:
    """RGB uint8 (side, side, 3): smooth blotches round one colour, by default a random one."""
    colour = rng.uniform(30, 225, 3) if colour is None else colour
    blotches = colour + contrast * rng.standard_normal((cells, cells, 3))
    return cv2.resize(blotches.clip(0, 255).astype(np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)


def blob(rng: np.random.Generator, radius: float) -> np.ndarray:
    """uint8: 255 inside a random outline, centred in a square."""
    side, lobes = int(3.2 * radius), np.arange(2, 5)[:, None]
    reach = radius * (1 + (rng.uniform(0, 0.16, (3, 1)) * np.cos(lobes * _ANGLES + rng.uniform(0, 7, (3, 1)))).sum(0))
    return _silhouette(side, reach)


def _sprite(rng: np.random.Generator, radius: float) -> np.ndarray:
    """RGBA uint8: a textured blob."""
    inside = blob(rng, radius)
    return np.dstack([texture(rng, len(inside), int(rng.integers(4, 10)), 22), inside])


def _silhouette(side: int, reach: np.ndarray, turn: float = 0.0, centre: np.ndarray | None = None) -> np.ndarray:
    """uint8 (side, side): 255 inside the outline that lies `reach` from the centre at each of the `_ANGLES`."""
    directions = np.stack([np.cos(_ANGLES + turn), np.sin(_ANGLES + turn)], axis=1)
    outline = (side / 2 if centre is None else centre) + reach[:, None] * directions
    return cv2.fillPoly(np.zeros((side, side), np.uint8), [outline.round().astype(np.int32)], (255,))


def portrait(rng: np.random.Generator, side: int, label: int, dark: bool = False) -> np.ndarray:
    """RGB uint8 (side, side, 3): one object of `CLASSES[label]`, in any pose, and in any surroundings or the dark."""
    (lobes, depth, colour), striped = list(_SHAPES.values())[label // 2], label % 2
    large = 2 * side  # Drawn larger and shrunk, for smooth edges.
    backdrop, surface = texture(rng, large, 5, 20), texture(rng, large, 4, 15, rng.normal(colour, 30))
    while np.abs(surface.mean((0, 1)) - backdrop.mean((0, 1))).max() < _LEAST_CONTRAST:
        backdrop = texture(rng, large, 5, 20)
    backdrop //= 8 if dark else 1
    if striped:
        across = np.tensordot(rng.dirichlet([1, 1]) ** 0.5 * [1, rng.choice([-1, 1])], np.indices((large, large)), 1)
        surface[across % (large / 7) < large / 14] //= 3
    reach = rng.uniform(0.25, 0.32) * large * (1 + depth * np.cos(lobes * _ANGLES))
    inside = _silhouette(large, reach, rng.uniform(0, 2 * np.pi), rng.uniform(0.42, 0.58, 2) * large)
    return cv2.resize(cv2.copyTo(surface, inside, backdrop), (side, side), interpolation=cv2.INTER_AREA)


def still_life(rng: np.random.Generator, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """RGB uint8 (side, side, 3) with one to four objects, their boxes (N, 4) as x1, y1, x2, y2, and their `SHAPES`."""
    image, boxes = texture(rng, side, 8, 20, rng.uniform(80, 170, 3)), []
    labels = rng.integers(len(SHAPES), size=rng.integers(1, 5))
    for label, cell in zip(labels, rng.permutation(4), strict=False):
        lobes, depth, colour = _SHAPES[SHAPES[label]]
        reach = rng.uniform(0.08, 0.18) * side * (1 + depth * np.cos(lobes * _ANGLES))
        centre = (np.array(divmod(cell, 2)) + rng.uniform(0.3, 0.7, 2)) * side / 2
        inside = _silhouette(side, reach, rng.uniform(0, 2 * np.pi), centre)
        cv2.copyTo(texture(rng, side, 12, 15, rng.normal(colour, 30)), inside, image)
        left, top, width, height = cv2.boundingRect(inside)
        boxes.append((left, top, left + width, top + height))
    return image, np.array(boxes, float), labels


def cut_out(rng: np.random.Generator, side: int, shape: str) -> np.ndarray:
    """RGBA uint8 (side, side, 4): one of the `SHAPES`, turned at random."""
    lobes, depth, colour = _SHAPES[shape]
    inside = _silhouette(side, 0.34 * side * (1 + depth * np.cos(lobes * _ANGLES)), rng.uniform(0, 2 * np.pi))
    return np.dstack([texture(rng, side, 6, 25, rng.normal(colour, 30)), inside])


def collage(rng: np.random.Generator, side: int) -> np.ndarray:
    """RGB uint8 (side, side, 3): shaded polygons of all sizes, which have edges at every scale as photographs do."""
    image, count = texture(rng, side, 8, 40), side**2 // 100
    radii = np.sort(side / 80 / rng.uniform(0.003, 1, (count, 1, 1)) ** 0.5, axis=0)[::-1]
    outlines = rng.uniform(0, side, (count, 1, 2)) + radii * rng.normal(0, 1, (count, 4, 2))
    colours = rng.uniform(40, 215, (count, 1)) + rng.normal(0, 25, (count, 3))
    for outline, colour in zip(outlines.astype(np.int32), colours.tolist(), strict=True):
        cv2.fillPoly(image, [outline], colour, cv2.LINE_AA)
    return cv2.addWeighted(image, 0.7, texture(rng, side, side // 12, 30), 0.3, 0)


@dataclass(frozen=True)
class _Layer:
    """A picture whose centre moves in a straight line and bounces between `low` and `high`, both (x, y)."""

    picture: np.ndarray
    start: np.ndarray
    velocity: np.ndarray
    low: np.ndarray
    high: np.ndarray
    angle: float = 0.0
    spin: float = 0.0

    def pose(self, time: int) -> np.ndarray:
        """(2, 3): the affine map from the picture to frame `time`."""
        room = self.high - self.low
        centre = self.high - np.abs((self.start + time * self.velocity - self.low) % (2 * room) - room)
        middle = len(self.picture) / 2
        pose = cv2.getRotationMatrix2D((middle, middle), self.angle + time * self.spin, 1)
        pose[:, 2] += centre - middle
        return pose


class Scene:
    """A video that is a function of its seed. An object may be an exact copy of another."""

    def __init__(self, seed: Sequence[int], size: tuple[int, int], objects: tuple[int, int]):
        """size: (height, width); objects: the fewest and the most."""
        rng = np.random.default_rng(seed)
        self.size = size
        extent, unit = np.array(size[::-1], float), min(size)
        backdrop = texture(rng, 2 * max(size), 14, 26)
        self._background = _Layer(backdrop, extent / 2, rng.normal(0, 0.012 * unit, 2), 0.1 * extent, 0.9 * extent)
        self._objects: list[_Layer] = []
        for cell in rng.permutation(MAX_OBJECTS)[: rng.integers(objects[0], objects[1] + 1)]:
            twin = self._objects and rng.random() < _LOOK_ALIKE_CHANCE
            picture = self._objects[-1].picture if twin else _sprite(rng, rng.uniform(0.13, 0.19) * unit)
            start = (np.array(divmod(cell, _GRID[0])) + rng.uniform(0.35, 0.65, 2)) / _GRID[::-1] * extent
            heading, speed = rng.uniform(0, 2 * np.pi), rng.uniform(0.02, 0.04) * unit
            velocity = speed * np.array([np.cos(heading), np.sin(heading)])
            turning = rng.uniform(0, 360), rng.normal(0, 3)
            self._objects.append(_Layer(picture, start, velocity, 0.1 * extent, 0.9 * extent, *turning))

    def render(self, time: int) -> tuple[np.ndarray, np.ndarray]:
        """The frame, RGB uint8 (H, W, 3), and its exact labels (H, W). Later objects cover earlier ones."""
        frame = cv2.warpAffine(self._background.picture, self._background.pose(time), self.size[::-1])
        labels = np.zeros(self.size, np.uint8)
        for label, layer in enumerate(self._objects, 1):
            drawn = cv2.warpAffine(layer.picture, layer.pose(time), self.size[::-1])
            covered = drawn[..., 3] > 127
            cv2.copyTo(cv2.cvtColor(drawn, cv2.COLOR_RGBA2RGB), covered.view(np.uint8), frame)
            labels[covered] = label
        return frame, labels
