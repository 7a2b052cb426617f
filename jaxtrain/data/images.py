"""Frames and masks as files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageOps

from jaxtrain.errors import UsageError

VOID = 255  # The label of pixels that no loss or score looks at.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")


def _palette() -> np.ndarray:
    """DAVIS's colours (256, 3): PASCAL VOC's for the first 22 labels, then greys."""
    bits = (np.arange(22)[:, None] >> np.arange(6)) & 1
    colours = np.minimum(128 * bits[:, :3] + 64 * bits[:, 3:], 191)
    return np.concatenate([colours, np.repeat(np.arange(22, 256)[:, None], 3, axis=1)]).astype(np.uint8)


PALETTE = _palette()


def list_images(folder: Path) -> list[Path]:
    """The images in a folder, in natural order, without hidden files."""
    files = (path for path in folder.glob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return natsorted((path for path in files if not path.name.startswith(".")), lambda x: x.stem, alg=ns.IGNORECASE)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {path}: {error}") from error


def read_frame(path: Path) -> np.ndarray:
    """RGB uint8 (H, W, 3)."""
    with _opened(path) as image:
        return np.asarray(image.convert("RGB"))


def read_mask(path: Path) -> np.ndarray:
    """Labels uint8 (H, W), from a palette or grey image. In a grey image of only 0 and 255, 255 is object 1."""
    with _opened(path) as image:
        if image.mode not in ("P", "L"):
            raise UsageError(f"The mask {path} is a {image.mode} image. Save it as a palette or 8-bit grey PNG.")
        labels, grey = np.asarray(image), image.mode == "L"
    return labels // 255 if grey and object_ids(labels) == [] else labels


def object_ids(labels: np.ndarray) -> list[int]:
    """The labels that occur, other than background and void, in ascending order."""
    return (np.flatnonzero(np.bincount(labels[labels > 0], minlength=256)[1:VOID]) + 1).tolist()


def write_mask(path: Path, labels: np.ndarray) -> None:
    """An 8-bit palette PNG whose indices are the labels (H, W)."""
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(PALETTE.tobytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_picture(path: Path, picture: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture).save(path, quality=92)
