"""Images as the frames of one video: the pages of one file, or several files that share one range of values."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image

from jaxtrain.data.images import (
    PHOTO_SIDE,
    PICTURE_SUFFIXES,
    DecodedFrame,
    File,
    decode_page,
    has_deep_pixels,
    has_pages,
    image_size,
    read_image,
    reading_image,
    require_max_area,
    to_8_bits,
)
from jaxtrain.data.pixel_depth import ValueRange
from jaxtrain.data.playback import Playback
from jaxtrain.errors import UsageError

_PAGE_LOCK = threading.Lock()


@dataclass(frozen=True)
class _DeepFrame(DecodedFrame):
    file: File
    values: ValueRange

    @property
    def stem(self) -> str:
        return self.file.stem

    def pixels(self) -> np.ndarray:
        return to_8_bits(read_image(self.file, PHOTO_SIDE), "RGB", self.values)

    def size(self) -> tuple[int, ...]:
        return image_size(self.file, PHOTO_SIDE)

    def __str__(self) -> str:
        return str(self.file)


def with_shared_range(frames: Sequence[File]) -> Sequence[File]:
    """Returns a video's frames so that, if they have more than 8 bits, one value is equally bright in all of them."""
    if not (frames and has_deep_pixels(frames[0])):
        return frames
    images = (read_image(frame, PHOTO_SIDE) for frame in frames)
    values = ValueRange.of(image for image in images if isinstance(image, np.ndarray))
    return [_DeepFrame(frame, values) for frame in frames]


def is_stack(path: Path) -> bool:
    """Returns whether a file is an image of several pages, such as a TIFF stack or an animated WebP."""
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        return False
    try:
        with Image.open(path) as image:
            return has_pages(image)
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return False  # Reading it as a single image reports the cause.


@lru_cache(8)
def _keep_open(stack: "ImageStack") -> Image.Image:
    """An animation's page builds on the one before, so reading onwards needs the same decoder."""
    return Image.open(stack.path.open("rb"))  # Given a path, Pillow maps it into memory, and garbles a turned TIFF.


class ImageStack:
    """The pages of an image file, as RGB uint8 frames (H, W, 3)."""

    def __init__(self, path: Path):
        self.path = path
        with reading_image(path), Image.open(path) as image:
            require_max_area(path, image.height, image.width)
            self.length: int = image.n_frames  # type: ignore[attr-defined]
            self._is_animation = image.format != "TIFF"
        first = self._page(0)
        self._values = None
        if isinstance(first, np.ndarray):
            self._values = ValueRange.of(np.asarray(self._page(index)) for index in range(self.length))
        self.size = to_8_bits(first, "L", self._values).shape

    @cached_property
    def playback(self) -> Playback:
        if not self._is_animation:
            return Playback()
        milliseconds = [round(self._page(index).info.get("duration", 0)) for index in range(self.length)]  # type: ignore[union-attr]
        if not all(milliseconds):
            return Playback()
        return Playback(Fraction(1, 1000), tuple(accumulate(milliseconds, initial=0)))

    def frame(self, index: int) -> np.ndarray:
        pixels = to_8_bits(self._page(index), "RGB", self._values)
        if pixels.shape[:2] != self.size:
            raise UsageError(f"Page {index + 1} of {self.path} is not the size of the first.")
        return pixels

    def _page(self, index: int) -> Image.Image | np.ndarray:
        with _PAGE_LOCK, reading_image(self.path):
            image = _keep_open(self)
            image.seek(index)
            require_max_area(self.path, image.height, image.width)
            return decode_page(self.path, image)
