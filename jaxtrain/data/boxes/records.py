"""What every layout is read into. Boxes are x1, y1, x2, y2, and an image spans 0 to its width and height."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data import scenes
from jaxtrain.data.images import PHOTO_SIDE, image_size, read_frame
from jaxtrain.errors import UsageError


class Box(NamedTuple):
    corners: Sequence[float]
    category: int  # Its id.
    ignored: bool = False  # A crowd, or marked as difficult: neither trained on nor missed.
    area: float | None = None  # Of the object, where that is known to differ from the box's.


class Generated(NamedTuple):
    seed: tuple[int, ...]
    side: int

    def draw(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return scenes.still_life(np.random.default_rng(self.seed), self.side)


class Annotated(NamedTuple):
    id: int | str
    name: str
    file: Path | Generated
    boxes: list[Box]
    size: tuple[int, int] | None = None  # Height and width, if the labels say.
    relative: bool = False  # The corners are shares of the size.

    def read(self) -> np.ndarray:
        """RGB uint8 (H, W, 3)."""
        image = read_frame(self.file, side=PHOTO_SIDE) if isinstance(self.file, Path) else self.file.draw()[0]
        self._require_size(*image.shape[:2])
        return image

    def with_size(self) -> "Annotated":
        """From the file's header, which must agree with the labels."""
        if not isinstance(self.file, Path):
            return self
        self._require_size(*(size := image_size(self.file, PHOTO_SIDE)))
        return self._replace(size=size)

    def _require_size(self, height: int, width: int) -> None:
        if self.size and self.size != (height, width):
            raise UsageError(
                f"{self.file} is {width}x{height} when upright, but its boxes are for {self.size[1]}x{self.size[0]}."
            )

    @property
    def extent(self) -> np.ndarray:
        """Width, height, width and height, once the size is known."""
        assert self.size
        return np.tile(self.size[::-1], 2)

    def corners(self) -> np.ndarray:
        """(N, 4) in pixels."""
        corners = np.array([box.corners for box in self.boxes], float).reshape(-1, 4)
        return corners * self.extent if self.relative else corners


class Listing(NamedTuple):
    images: list[Annotated]
    categories: dict[int, str]  # Names by id, in the order of the ids.


def checked_box(where: str, corners: Sequence[Any], category: int, ignored: bool = False, area: Any = None) -> Box:
    x1, y1, x2, y2 = map(float, corners)
    if not (0 <= x2 - x1 < np.inf and 0 <= y2 - y1 < np.inf):
        raise UsageError(f"{where}: the box is {x2 - x1:g} wide and {y2 - y1:g} high. Neither may be negative.")
    return Box((x1, y1, x2, y2), category, ignored, None if area is None else float(area))


def coco_box(where: str, bbox: Sequence[Any], category: int, ignored: bool = False, area: Any = None) -> Box:
    left, top, width, height = map(float, bbox)
    return checked_box(where, (left, top, left + width, top + height), category, ignored, area)


def rectangles(corners: np.ndarray) -> np.ndarray:
    """(N, 4) as left, top, width and height."""
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).astype(float)


def require_image(where: object, file: Path) -> Path:
    if not file.is_file():
        raise UsageError(f"{where}: there is no image {file}.")
    return file
