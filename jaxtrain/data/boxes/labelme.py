"""LabelMe's format: a JSON file beside each image. A rectangle is a box, and an outline gives its bounding box."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.boxes.records import AnnotatedImage, Box, Listing, validated_box
from jaxtrain.data.images import list_files, list_frames
from jaxtrain.data.labelme import BACKGROUND, IGNORED, read_labelme_files
from jaxtrain.data.numbering import require_images
from jaxtrain.errors import UsageError, require_choice

LAYOUT = "JSON files beside the images in {0}/"
_SHAPES = ("rectangle", "polygon", "circle", "mask")


def locate(root: Path, split: str) -> Path | None:
    """Returns the split's folder, if one of its images has a JSON file. `root` itself may be the training split."""
    for folder in (root / split, *([root] if split == "train" else [])):
        labelled = {file.stem for file in list_files(folder, (".json",))}
        if labelled and any(image.stem in labelled for image in list_frames(folder)):
            return folder
    return None


def read(root: Path, split: str, folder: Path) -> Listing:
    """The categories are the labels that occur, numbered alphabetically from 1."""
    contents, image_files = read_labelme_files(folder), {file.stem: file for file in list_frames(folder)}
    require_images("JSON files", {file.stem: file for file in contents}, image_files, folder)
    images = {stem: AnnotatedImage(stem, file.name, file, []) for stem, file in image_files.items()}
    file = folder
    try:
        labels = set()
        for file in contents:
            labels |= {str(shape["label"]) for shape in contents[file]["shapes"]} - {BACKGROUND, IGNORED}
        ids = {label: number for number, label in enumerate(sorted(labels), 1)}
        for file, content in contents.items():
            shapes = enumerate(content["shapes"], 1)
            boxes = [_box(f"{file}, shape {n}", x, ids[str(x["label"])]) for n, x in shapes if str(x["label"]) in ids]
            size = int(content.get("imageHeight") or 0), int(content.get("imageWidth") or 0)
            images[file.stem] = images[file.stem]._replace(boxes=boxes, size=size if all(size) else None)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{file} is not in LabelMe's format ({error!r}).") from error
    return Listing(list(images.values()), {number: label for label, number in ids.items()})


def _box(where: str, shape: Mapping[str, Any], category: int) -> Box:
    kind = shape.get("shape_type") or "polygon"
    require_choice(f"shape in {where}:", kind, _SHAPES)
    points = np.array(shape["points"], float).reshape(-1, 2)
    if kind == "circle":
        points = points[0] + math.dist(*points) * np.array([[-1], [1]])
    return validated_box(where, [*points.min(0), *points.max(0)], category)
