"""Listing, reading and writing image files.

Listings are in natural order (2 before 10) and skip hidden files. Reading applies the EXIF orientation,
and refuses a file of several pages.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from natsort import natsorted, ns
from PIL import ExifTags, Image, ImageOps

from jaxtrain.data.numbering import in_time_order
from jaxtrain.data.pixel_depth import ValueRange
from jaxtrain.errors import UsageError
from jaxtrain.paths import HIDDEN_PREFIXES

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
FRAME_SIDE = 4096  # An image that is used at full size may have the area of a square with this side.
PHOTO_SIDE = 8192  # An image that is scaled down right after decoding may have the area of a square with this side.
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # These EXIF orientations swap the height and the width.
_DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_TIFF_PREVIEW = 1  # The bit of TIFF's NewSubfileType that marks a page as a smaller copy of the image.
_TIFF_UNSIGNED, _TIFF_WHITE_IS_ZERO = (1,), 0


class File(Protocol):
    """A path, or a file inside a packed data set. Error messages name it by its `str`."""

    @property
    def stem(self) -> str: ...

    def read_bytes(self) -> bytes: ...

    def __hash__(self) -> int: ...


class DecodedFrame(ABC):
    """A `File` whose pixels are at hand, so that `read_frame` need not encode and decode them."""

    @abstractmethod
    def pixels(self) -> np.ndarray:
        """Returns RGB uint8 (H, W, 3)."""

    def size(self) -> tuple[int, ...]:
        return self.pixels().shape[:2]

    def read_bytes(self) -> bytes:
        Image.fromarray(self.pixels()).save(encoded := BytesIO(), "png", compress_level=1)
        return encoded.getvalue()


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


def list_frames(folder: Path, leave_out: Path | None = None) -> list[Path]:
    """Returns the images directly in a folder in the order of time. They must have distinct stems."""
    frames: dict[str, Path] = {}
    for path in _list_visible(folder):
        if path.suffix.lower() not in PICTURE_SUFFIXES or (leave_out and path.resolve() == leave_out.resolve()):
            continue
        if path.stem in frames:
            raise UsageError(f"{path} and {frames[path.stem].name} are both frame {path.stem!r}. Move one away.")
        frames[path.stem] = path
    return in_time_order(list(frames.values()))


def require_max_area(origin: object, height: int, width: int, side: int = FRAME_SIDE) -> None:
    """Raises `UsageError` if an image has more than `side`² pixels."""
    if height * width > side**2:
        raise UsageError(f"{origin} has {width}x{height} pixels; the limit is {side}x{side} in area. Scale it down.")


@contextmanager
def reading_image(file: object) -> Iterator[None]:
    """Turns Pillow's errors into a `UsageError` that names the file."""
    try:
        yield
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"Cannot read {file}: it is not an image, or none of a kind that Pillow reads.") from error
    except (OSError, EOFError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {file}: {error}") from error


@contextmanager
def _open_image(file: File, side: int) -> Iterator[Image.Image]:
    """Opens an image of one page without decoding it."""
    with reading_image(file), Image.open(BytesIO(file.read_bytes())) as image:
        require_max_area(file, image.height, image.width, side)
        if has_pages(image):
            raise UsageError(
                f"{file} has {image.n_frames} pages, where one image is expected. "  # type: ignore[attr-defined]
                "Give that file itself as the video, or save each page as an image."
            )
        yield image


def has_pages(image: Image.Image) -> bool:
    """The previews and depth maps that cameras and scanners append to an image are no pages."""
    if not getattr(image, "is_animated", False) or image.format == "MPO":
        return False
    if image.format != "TIFF":
        return True
    image.seek(1)
    is_preview = image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _TIFF_PREVIEW
    image.seek(0)
    return not is_preview


def is_image(path: Path) -> bool:
    """Returns whether the file starts with the header of an image."""
    try:
        Image.open(path).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True


def _is_16_bit_colour(image: Image.Image) -> bool:
    """Pillow would keep only the high byte of such an image."""
    if image.mode not in ("RGB", "RGBA", "LA") or image.format not in ("PNG", "TIFF"):
        return False
    return any(";16" in str(tile.args) for tile in getattr(image, "tile", [])[:1])


def has_deep_pixels(file: File) -> bool:
    """Returns whether an image has more than 8 bits per channel, without decoding it."""
    if isinstance(file, DecodedFrame):
        return False
    with _open_image(file, PHOTO_SIDE) as image:
        return image.mode in _DEEP_MODES or _is_16_bit_colour(image)


def decode_page(file: File, image: Image.Image) -> Image.Image | np.ndarray:
    """Decodes the page that an open image is at. See `read_image`."""
    if _is_16_bit_colour(image):
        return _decode_16_bit_colour(file, image.tell())
    tags = dict(getattr(image, "tag_v2", {})) if image.mode in _DEEP_MODES else {}
    upright = ImageOps.exif_transpose(image)  # This is a copy, so an animation's next page is drawn on the stored one.
    upright.format = image.format
    if image.mode not in _DEEP_MODES:
        return upright
    values = np.asarray(upright)
    if not np.isfinite(values).all():
        raise UsageError(f"{file} has values that are not finite. Replace them with numbers.")
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        raise UsageError(f"{file} has more than 8 bits, with 0 as white. Save it with 0 as black.")
    if image.mode == "I" and tags and tags.get(ExifTags.Base.SampleFormat, _TIFF_UNSIGNED) == _TIFF_UNSIGNED:
        return values.view(np.uint32)  # Pillow has only signed 32-bit integers.
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _decode_16_bit_colour(file: File, page: int) -> np.ndarray:
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
    if isinstance(file, Path):
        _, pages = cv2.imreadmulti(str(file), page, 1, flags=flags)
    else:
        _, pages = cv2.imdecodemulti(np.frombuffer(file.read_bytes(), np.uint8), flags)
    if not pages:
        raise UsageError(f"Cannot read the 16-bit colour image {file}.")
    return pages[0][..., ::-1]


def read_image(file: File, side: int = FRAME_SIDE) -> Image.Image | np.ndarray:
    """Returns the upright image in its own Pillow mode or, with more than 8 bits, as values (H, W) or (H, W, 3)."""
    with _open_image(file, side) as image:
        return decode_page(file, image)


def image_size(file: File, side: int = FRAME_SIDE) -> tuple[int, int]:
    """Returns the height and width of the upright image, without decoding it."""
    if isinstance(file, DecodedFrame):
        height, width = file.size()
        return height, width
    with _open_image(file, side) as image:
        # Pillow turns a TIFF by itself. It would decode a whole PNG to look for EXIF data that is not in its header.
        is_still_to_turn = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        if is_still_to_turn and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS:
            return image.width, image.height
        return image.height, image.width


def require_one_size(frames: Sequence[File]) -> None:
    first_height, first_width = image_size(frames[0])
    for file in frames:
        height, width = image_size(file)
        if (height, width) != (first_height, first_width):
            raise UsageError(f"{file} has {width}x{height} pixels, but {frames[0]} has {first_width}x{first_height}.")


def to_8_bits(image: Image.Image | np.ndarray, mode: str, values: ValueRange | None = None) -> np.ndarray:
    """Converts what `read_image` returns to a Pillow mode. Deep pixels are scaled by `values` or their own range."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray((values or ValueRange.of([image])).to_uint8(image))
    if image.mode == "LAB":  # Pillow converts this only to RGB.
        image = image.convert("RGB")
    return np.asarray(image if image.mode == mode else image.convert(mode))


def read_frame(file: File, mode: str = "RGB", side: int = FRAME_SIDE) -> np.ndarray:
    """Returns the upright image as an array in a Pillow mode, by default RGB uint8 (H, W, 3)."""
    if isinstance(file, DecodedFrame) and mode == "RGB":
        return file.pixels()
    return to_8_bits(read_image(file, side), mode)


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
