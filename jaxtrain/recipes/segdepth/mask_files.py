"""Reads segmentation masks as uint8 (H, W) class indices, with VOID for the pixels to ignore."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxtrain.data.images import PHOTO_SIDE, read_image
from jaxtrain.data.masks import VOID, whole_numbers
from jaxtrain.errors import UsageError

# The 19 classes that Cityscapes evaluates, by their label ids. A class's index is its position here.
CITYSCAPES_CLASSES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}


def read_mask(file: Path, class_count: int, ignored: Sequence[int] = (VOID,)) -> np.ndarray:
    """Reads a mask of class indices, and refuses any value that is neither a class nor `ignored`."""
    values = _read_values(file)
    is_ignored = np.isin(values, ignored)
    invalid_values = values[~is_ignored & (values >= class_count)]
    if invalid_values.size:
        raise UsageError(
            f"The mask {file} holds the value {invalid_values[0]}, but the classes go from 0 to {class_count - 1}, "
            f"and {ignored[0]} is ignored. Fix the mask, or list more classes."
        )
    return np.where(is_ignored, VOID, values).astype(np.uint8)


def read_cityscapes_mask(file: Path) -> np.ndarray:
    """Reads a `labelIds` mask, and maps its ids to class indices."""
    class_indices = np.full(VOID + 1, VOID, np.uint8)
    class_indices[list(CITYSCAPES_CLASSES)] = range(len(CITYSCAPES_CLASSES))
    return class_indices[_read_values(file).clip(max=VOID)]


def _read_values(file: Path) -> np.ndarray:
    """Returns the values (H, W) of a grey or palette image, or of an RGB one whose channels are equal."""
    image = read_image(file, PHOTO_SIDE)
    if isinstance(image, np.ndarray):
        return whole_numbers(file, image)
    if image.mode in ("P", "L", "1"):
        return np.asarray(image).astype(np.uint16)
    rgb = np.asarray(image.convert("RGB"))
    if (rgb != rgb[..., :1]).any():
        raise UsageError(f"The mask {file} is in colour. Save it as a grey or palette PNG of class numbers.")
    return rgb[..., 0]
