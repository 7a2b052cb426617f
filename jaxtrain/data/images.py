"""Listing, reading and writing image files.

Listings are in natural order (2 before 10) and skip hidden files. Reading applies the EXIF orientation.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from natsort import natsorted, ns
from PIL import ExifTags, Image, ImageOps

from jaxtrain.errors import UsageError
from jaxtrain.paths import HIDDEN_PREFIXES

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
FRAME_SIDE = 4096  # An image that is used at full size may have the area of a square with this side.
PHOTO_SIDE = 8192  # An image that is scaled down right after decoding may have the area of a square with this side.
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # These EXIF orientations swap the height and the width.


class File(Protocol):
    """A path, or a file inside a packed data set. Error messages name it by its `str`."""

    @property
    def stem(self) -> str: ...

    def read_bytes(self) -> bytes: ...

    def __hash__(self) -> int: ...


def _list_visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("*") if not path.name.startswith(HIDDEN_PREFIXES))
    return natsorted(sorted(paths), lambda path: path.stem, alg=ns.IGNORECASE)


def list_folders(folder: Path) -> list[Path]:
    return [path for path in _list_visible(folder) if path.is_dir()]


def list_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Returns the files directly in a folder that have one of the lower-case suffixes, in any case."""
    return [path for path in _list_visible(folder) if path.name.lower().endswith(suffixes) and not path.is_dir()]


def list_pictures(folder: Path, suffixes: tuple[str, ...] = PICTURE_SUFFIXES) -> list[Path]:
    """Returns the images in a folder, followed by those in its subfolders, recursively."""
    files = list_files(folder, suffixes)
    for subfolder in list_folders(folder):
        files += list_pictures(subfolder, suffixes)
    return files


def files_by_stem(folder: Path, suffixes: tuple[str, ...] = PICTURE_SUFFIXES) -> dict[str, Path]:
    """Returns the files in a folder and its subfolders, keyed by their relative path without the suffix."""
    files: dict[str, Path] = {}
    for path in list_pictures(folder, suffixes):
        stem = path.relative_to(folder).with_suffix("").as_posix()
        if stem in files:
            raise UsageError(f"{path} and {files[stem].name} differ only in their suffix. Move one away.")
        files[stem] = path
    return files


def list_frames(folder: Path) -> list[Path]:
    """Returns the images directly in a folder, which must have distinct stems."""
    frames: dict[str, Path] = {}
    for path in _list_visible(folder):
        if path.suffix.lower() not in PICTURE_SUFFIXES:
            continue
        if path.stem in frames:
            raise UsageError(f"{path} and {frames[path.stem].name} are both frame {path.stem!r}. Move one away.")
        frames[path.stem] = path
    return list(frames.values())


def require_max_area(origin: object, height: int, width: int, side: int = FRAME_SIDE) -> None:
    """Raises `UsageError` if an image has more than `side`² pixels."""
    if height * width > side**2:
        raise UsageError(f"{origin} has {width}x{height} pixels; the limit is {side}x{side} in area. Scale it down.")


@contextmanager
def _open_image(file: File, side: int) -> Iterator[Image.Image]:
    """Opens an image without decoding it. Decoding errors inside the `with` block become `UsageError` too."""
    try:
        with Image.open(BytesIO(file.read_bytes())) as image:
            require_max_area(file, image.height, image.width, side)
            yield image
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"Cannot read {file}: it is not an image.") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {file}: {error}") from error


def is_image(path: Path) -> bool:
    """Returns whether the file starts with the header of an image."""
    try:
        Image.open(path).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True


def read_image(file: File, side: int = FRAME_SIDE) -> Image.Image:
    """Returns the decoded, upright image, in the Pillow mode that it was saved in."""
    with _open_image(file, side) as image:
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return image


def image_size(file: File, side: int = FRAME_SIDE) -> tuple[int, int]:
    """Returns the height and width of the upright image, without decoding it."""
    with _open_image(file, side) as image:
        # Pillow would decode a whole PNG to look for EXIF data that is not in its header.
        has_cheap_exif = image.format != "PNG" or "exif" in image.info
        if has_cheap_exif and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS:
            return image.width, image.height
        return image.height, image.width


def require_one_size(frames: Sequence[File]) -> None:
    first_height, first_width = image_size(frames[0])
    for file in frames:
        height, width = image_size(file)
        if (height, width) != (first_height, first_width):
            raise UsageError(f"{file} has {width}x{height} pixels, but {frames[0]} has {first_width}x{first_height}.")


def read_frame(file: File, mode: str = "RGB", side: int = FRAME_SIDE) -> np.ndarray:
    """Returns the upright image as an array in a Pillow mode, by default RGB uint8 (H, W, 3)."""
    image = read_image(file, side)
    if image.mode == "I;16":  # Pillow would clip 16-bit values to 255 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(image)


def picture_file(folder: Path, name: str, picture: np.ndarray) -> Path:
    """Returns the path to save a picture at: a PNG if it has an alpha channel, and otherwise a JPEG."""
    suffix = "png" if picture.shape[-1] == 4 else "jpg"
    return folder / f"{name}.{suffix}"


def write_picture(path: Path, picture: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture).save(path, quality=92)


def shrink_to_fit(image: np.ndarray, max_side: int) -> np.ndarray:
    """Scales an image (H, W, ...) down, if necessary, so that its longer side is at most `max_side`."""
    return rescale(image, min(1, max_side / max(image.shape[:2])))


def rescale(image: np.ndarray, factor: float) -> np.ndarray:
    """Scales an image (H, W, ...) bilinearly, or by area averaging if it shrinks to less than half."""
    height, width = (max(1, round(side * factor)) for side in image.shape[:2])
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if factor < 0.5 else cv2.INTER_LINEAR)
