"""The records that every annotation format is read into.

Boxes are x1, y1, x2, y2 in continuous coordinates, in which an image spans from 0 to its width and height.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data import scenes
from jaxtrain.data.images import PHOTO_SIDE, image_size, read_frame
from jaxtrain.errors import UsageError


class Box(NamedTuple):
    corners: Sequence[float]
    category: int  # The data set's category id or, after renumbering, the index into `data.classes`.
    ignored: bool = False  # A crowd or a difficult object is not trained on, and missing it costs nothing.
    area: float | None = None  # The object's area in pixels, if the annotation has one besides the box.


class Generated(NamedTuple):
    """A synthetic image, which takes the place of a file."""

    seed: tuple[int, ...]
    side: int

    def draw(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the image (side, side, 3), its boxes (N, 4) and their indices (N,) into `scenes.SHAPES`."""
        return scenes.detection_image(np.random.default_rng(self.seed), self.side)


class AnnotatedImage(NamedTuple):
    """An image with its boxes. The pixels are read on demand."""

    id: int | str
    name: str
    file: Path | Generated
    boxes: list[Box]
    size: tuple[int, int] | None = None  # The height and width, if they are known.
    relative: bool = False  # Whether the boxes' corners are fractions of the size instead of pixels.

    def read(self) -> np.ndarray:
        """Returns the image, RGB uint8 (H, W, 3)."""
        image = read_frame(self.file, side=PHOTO_SIDE) if isinstance(self.file, Path) else self.file.draw()[0]
        self._require_size(*image.shape[:2])
        return image

    def with_size(self) -> "AnnotatedImage":
        """Returns a copy with the `size` in the file's header, which must agree with the annotation's."""
        if not isinstance(self.file, Path):
            return self
        size = image_size(self.file, PHOTO_SIDE)
        self._require_size(*size)
        return self._replace(size=size)

    def _require_size(self, height: int, width: int) -> None:
        if self.size and self.size != (height, width):
            raise UsageError(
                f"{self.file} is {width}x{height} when upright, but its boxes are for {self.size[1]}x{self.size[0]}."
            )

    @property
    def extent(self) -> np.ndarray:
        """The array (width, height, width, height), which scales or clips corners. The size must be known."""
        assert self.size
        return np.tile(self.size[::-1], 2)

    def corners(self) -> np.ndarray:
        """Returns the corners of all boxes (N, 4), in pixels."""
        corners = np.array([box.corners for box in self.boxes], float).reshape(-1, 4)
        return corners * self.extent if self.relative else corners


class Listing(NamedTuple):
    """The images and the categories of one split."""

    images: list[AnnotatedImage]
    categories: dict[int, str]  # The name of each category id, in ascending order of the ids.


def validated_box(where: str, corners: Sequence[Any], category: int, ignored: bool = False, area: Any = None) -> Box:
    """Returns a box from an annotation's corners, or raises `UsageError` if its size is negative or not finite."""
    x1, y1, x2, y2 = map(float, corners)
    width, height = x2 - x1, y2 - y1
    if not (0 <= width < np.inf and 0 <= height < np.inf):
        raise UsageError(f"{where}: the box is {width:g} wide and {height:g} high. Neither may be negative.")
    return Box((x1, y1, x2, y2), category, ignored, None if area is None else float(area))


def coco_box(where: str, bbox: Sequence[Any], category: int, ignored: bool = False, area: Any = None) -> Box:
    """Returns a validated box from COCO's left, top, width and height."""
    left, top, width, height = map(float, bbox)
    return validated_box(where, (left, top, left + width, top + height), category, ignored, area)


def require_upright(where: str, rotation: Any) -> None:
    """CVAT exports a rotated box as the upright one, with the angle among its attributes."""
    if float(rotation or 0) % 180:
        raise UsageError(f"{where}: the box is rotated by {rotation}°. Only upright boxes are read.")


def corners_to_xywh(corners: np.ndarray) -> np.ndarray:
    """Converts corners (N, 4) to left, top, width and height."""
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).astype(float)


def require_image(where: object, file: Path) -> Path:
    if not file.is_file():
        raise UsageError(f"{where}: there is no image {file}.")
    return file
