"""The YOLO annotation format: one text file for each image, with a line `class x y width height` for each object.

The centre and the size are fractions of the image's size. A line may also hold a class and the points of a polygon.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxtrain.data.boxes import yolo_files
from jaxtrain.data.boxes.records import AnnotatedImage, Box, Listing, validated_box
from jaxtrain.data.text import read_text
from jaxtrain.errors import UsageError

LAYOUT = "images/{0}/ with labels/{0}/, or what data.yaml gives as `{0}`"
_MAX_COORDINATE = 1.5  # A box may reach past the image's edge, but a larger number must be in pixels by mistake.
_TRIANGLE_COLUMNS = 7
_EXTRA_COLUMNS_ADVICE = "If further columns hold a confidence or a track id, remove them."

locate = yolo_files.locate


def read(root: Path, split: str, location: Path) -> Listing:
    """Reads a split. An image without a label file has no objects. Classes without names are named by their numbers."""
    class_names = yolo_files.class_names(root)
    files = yolo_files.list_split(location, split)
    lines = [_read_lines(file.labels) if file.labels else {} for file in files]
    _refuse_false_triangles(row for of_file in lines for row in of_file.items())

    images = []
    for file, of_file in zip(files, lines, strict=True):
        boxes = [_parse_box(where, line, class_names) for where, line in of_file.items()]
        images.append(
            AnnotatedImage(file.name.removesuffix(file.image.suffix), file.name, file.image, boxes, relative=True)
        )
    if not class_names:
        used_classes = sorted({box.category for image in images for box in image.boxes})
        class_names = {category: str(category) for category in used_classes}
    return Listing(images, class_names)


def _read_lines(file: Path) -> dict[str, str]:
    """Returns the lines that are not blank, by where they are."""
    lines = enumerate(read_text(file).splitlines(), 1)
    return {f"{file}, line {number}": line for number, line in lines if line.strip()}


def _refuse_false_triangles(rows: Iterable[tuple[str, str]]) -> None:
    """A box with two more columns looks like a triangle, unless the data has other polygons or it is no valid box."""
    ambiguous = None
    for where, line in rows:
        cells = line.split()
        if len(cells) > _TRIANGLE_COLUMNS:
            return
        if len(cells) == _TRIANGLE_COLUMNS and not ambiguous:
            corners = _parse_box(where, " ".join(cells[:5]), {}).corners
            ambiguous = where if cells[-1].isdecimal() or (min(corners) > -0.01 and max(corners) < 1.01) else None
    if ambiguous:
        raise UsageError(
            f"{ambiguous}: this has {_TRIANGLE_COLUMNS} columns, and a box has 5. {_EXTRA_COLUMNS_ADVICE} "
            "If it is a triangle, repeat its last point."
        )


def _parse_box(where: str, line: str, class_names: dict[int, str]) -> Box:
    """Parses a line. A polygon, which has three points or more, gives its bounding box."""
    try:
        category, *coordinates = map(float, line.split())
        points = np.reshape(coordinates, (-1, 2))
        is_valid = len(points) >= 2 and category.is_integer() and category >= 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError(
            f"{where}: {line.strip()[:80]!r} is not a class number, a centre x and y, a width and a height. "
            + _EXTRA_COLUMNS_ADVICE
        )
    largest = np.abs(points).max()
    if largest > _MAX_COORDINATE:
        raise UsageError(f"{where}: {largest:g} is no share of the image. Divide pixels by its size.")
    if class_names and category not in class_names:
        raise UsageError(
            f"{where}: the class {category:g} is unknown. There are names for {min(class_names)} to {max(class_names)}."
        )
    if len(points) > 2:
        corners = [*points.min(0), *points.max(0)]
    else:
        centre, size = points
        corners = [*(centre - size / 2), *(centre + size / 2)]
    return validated_box(where, corners, int(category))
