"""Image files, as people really save them."""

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
FRAME_SIDE, PHOTO_SIDE = 4096, 8192  # Of a square with the largest area: of what is kept whole, or scaled down at once.


class File(Protocol):
    """A path, or a file inside a packed data set. Its `str` names it in messages."""

    @property
    def stem(self) -> str: ...

    def read_bytes(self) -> bytes: ...

    def __hash__(self) -> int: ...


def _visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("*") if not path.name.startswith(HIDDEN_PREFIXES))
    return natsorted(sorted(paths), lambda path: path.stem, alg=ns.IGNORECASE)


def list_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in _visible(folder) if path.name.lower().endswith(suffixes) and not path.is_dir()]


def list_pictures(folder: Path, suffixes: tuple[str, ...] = PICTURE_SUFFIXES) -> list[Path]:
    """The images in a folder and below it."""
    below = [path for inner in list_folders(folder) for path in list_pictures(inner, suffixes)]
    return list_files(folder, suffixes) + below


def by_stem(folder: Path, suffixes: tuple[str, ...] = PICTURE_SUFFIXES) -> dict[str, Path]:
    """The files in a folder and below it, by their path inside it without the suffix."""
    files: dict[str, Path] = {}
    for path in list_pictures(folder, suffixes):
        if (other := files.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)) != path:
            raise UsageError(f"{path} and {other.name} differ only in their suffix. Move one away.")
    return files


def list_frames(folder: Path) -> list[Path]:
    """Frames in natural order, without what operating systems leave behind."""
    images: dict[str, Path] = {}
    for path in _visible(folder):
        if path.suffix.lower() in PICTURE_SUFFIXES and images.setdefault(path.stem, path) != path:
            raise UsageError(f"{path} and {images[path.stem].name} are both frame {path.stem!r}. Move one away.")
    return list(images.values())


def list_folders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def require_size(origin: object, height: int, width: int, side: int = FRAME_SIDE) -> None:
    if height * width > side**2:
        raise UsageError(f"{origin} has {width}x{height} pixels; the limit is {side}x{side} in area. Scale it down.")


@contextmanager
def _opened(file: File, side: int) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(file.read_bytes())) as image:
            require_size(file, image.height, image.width, side)
            yield image
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"Cannot read {file}: it is not an image.") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {file}: {error}") from error


def is_image(path: Path) -> bool:
    """By its header alone."""
    try:
        Image.open(path).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True


def read_image(file: File, side: int = FRAME_SIDE) -> Image.Image:
    """Decoded and upright, in the mode that it was saved in."""
    with _opened(file, side) as image:
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return image


def image_size(file: File, side: int = FRAME_SIDE) -> tuple[int, int]:
    """The upright height and width."""
    with _opened(file, side) as image:
        tags = image.getexif() if image.format != "PNG" or "exif" in image.info else {}  # It would decode all of a PNG.
        on_its_side = tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if on_its_side else (image.height, image.width)


def require_one_size(frames: Sequence[File]) -> None:
    height, width = image_size(frames[0])
    for file in frames:
        if (size := image_size(file)) != (height, width):
            raise UsageError(f"{file} has {size[1]}x{size[0]} pixels, but {frames[0]} has {width}x{height}.")


def read_frame(file: File, mode: str = "RGB", side: int = FRAME_SIDE) -> np.ndarray:
    """uint8 (H, W, 3), or as Pillow's other modes have it."""
    image = read_image(file, side)
    if image.mode == "I;16":  # Pillow's conversion would clip it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image if image.mode == mode else image.convert(mode))


def picture_file(folder: Path, name: str, picture: np.ndarray) -> Path:
    """A JPEG, unless there is an alpha channel to keep."""
    return folder / f"{name}.{'png' if picture.shape[-1] == 4 else 'jpg'}"


def write_picture(path: Path, picture: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture).save(path, quality=92)


def shrunk(image: np.ndarray, max_side: int) -> np.ndarray:
    return scaled(image, min(1, max_side / max(image.shape[:2])))


def scaled(image: np.ndarray, factor: float) -> np.ndarray:
    size = [max(1, round(side * factor)) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if factor < 0.5 else cv2.INTER_LINEAR)
