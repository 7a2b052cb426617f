"""What every layout is read into. Boxes are x1, y1, x2, y2, and an image spans 0 to its width and height."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data import scenes
from jaxtrain.data.images import image_size, read_frame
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
        image = read_frame(self.file) if isinstance(self.file, Path) else self.file.draw()[0]
        if self.size and self.size != image.shape[:2]:
            raise UsageError(
                f"{self.file} is {image.shape[1]}x{image.shape[0]} when upright, but its boxes are for "
                f"{self.size[1]}x{self.size[0]}."
            )
        return image

    def height_and_width(self) -> tuple[int, int]:
        return self.size or image_size(self.file)  # type: ignore[arg-type]

    def corners(self, size: Sequence[int] | None = None) -> np.ndarray:
        """(N, 4) in pixels. Giving the image's size saves reading it."""
        corners = np.array([box.corners for box in self.boxes], float).reshape(-1, 4)
        return corners * np.tile((size or self.height_and_width())[1::-1], 2) if self.relative else corners


class Listing(NamedTuple):
    images: list[Annotated]
    categories: dict[int, str]  # Names by id, in the order of the ids.
    labelled: bool = True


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


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read {path} as UTF-8 text: {error}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as JSON: {error}") from error
