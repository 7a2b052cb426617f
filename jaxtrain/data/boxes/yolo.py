"""The YOLO annotation format: one text file for each image, with a line `class x y width height` for each object.

The centre and the size are fractions of the image's size. A line may also hold a class and the points of a polygon.
"""

from pathlib import Path

import numpy as np

from jaxtrain.data.boxes.records import AnnotatedImage, Box, Listing, validated_box
from jaxtrain.data.images import files_by_stem
from jaxtrain.data.text import read_text
from jaxtrain.errors import UsageError, import_extra, join_first_few

LAYOUT = "images/{0}/ with labels/{0}/"
_FOLDERS = ("{kind}/{split}", "{kind}/{split}2017", "{split}/{kind}")
# The class names come from the first of these groups of glob patterns that matches a file with names.
_CLASS_NAME_FILES = (
    ("data.yaml",),
    ("[!.]*.yaml", "[!.]*.yml"),
    ("obj.names", "classes.txt", "labels/classes.txt", "labels/*/classes.txt", "*/labels/classes.txt"),
)
_MAX_COORDINATE = 1.5  # A box may reach past the image's edge, but a larger number must be in pixels by mistake.


def _candidate_folders(root: Path, split: str, kind: str) -> list[Path]:
    return [root / template.format(kind=kind, split=split) for template in _FOLDERS]


def locate(root: Path, split: str) -> Path | None:
    """Returns a split's folder of images, or None."""
    return next(filter(Path.is_dir, _candidate_folders(root, split, "images")), None)


def read(root: Path, split: str, image_folder: Path) -> Listing:
    """Reads a split. An image without a label file has no objects. Classes without names are named by their numbers."""
    layout_index = _candidate_folders(root, split, "images").index(image_folder)
    label_folder = _candidate_folders(root, split, "labels")[layout_index]
    class_names = _find_class_names(root)
    image_files = files_by_stem(image_folder)
    label_files = files_by_stem(label_folder, (".txt",))
    label_files.pop("classes", None)  # Some labelling tools save classes.txt among the label files.
    if orphans := [str(file) for stem, file in label_files.items() if stem not in image_files]:
        raise UsageError(f"{image_folder} has no image for {join_first_few(orphans)}.")

    images = []
    for stem, file in image_files.items():
        boxes = _read_boxes(label_files[stem], class_names) if stem in label_files else []
        images.append(AnnotatedImage(stem, file.relative_to(image_folder).as_posix(), file, boxes, relative=True))
    if not class_names:
        used_classes = sorted({box.category for image in images for box in image.boxes})
        class_names = {category: str(category) for category in used_classes}
    return Listing(images, class_names)


def _read_boxes(file: Path, class_names: dict[int, str]) -> list[Box]:
    lines = enumerate(read_text(file).splitlines(), 1)
    return [_parse_box(f"{file}, line {number}", line, class_names) for number, line in lines if line.strip()]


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
            f"{where}: {line.strip()[:80]!r} is not a class number, a centre x and y, a width and a height."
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


def _find_class_names(root: Path) -> dict[int, str]:
    """Returns the name of each class number, or nothing. Files of one group of `_CLASS_NAME_FILES` must agree."""
    for patterns in _CLASS_NAME_FILES:
        files = sorted(file for pattern in patterns for file in root.glob(pattern))
        names_by_file = {file: names for file in files if (names := _read_class_names(file))}
        if names_by_file:
            first, *others = names_by_file.values()
            if any(names != first for names in others):
                raise UsageError(f"{join_first_few(map(str, names_by_file))} name different classes. Keep one.")
            return first
    return {}


def _read_class_names(file: Path) -> dict[int, str]:
    if file.suffix not in (".yaml", ".yml"):
        return dict(enumerate(map(str.strip, read_text(file).strip().splitlines())))
    yaml = import_extra("yaml", "detect", f"Reading {file}")
    try:
        # BaseLoader leaves every value a string. The other loaders would turn a class called `no` into False.
        settings = yaml.load(read_text(file), yaml.BaseLoader)
        if not isinstance(settings, dict) or "names" not in settings:
            return {}
        if "kpt_shape" in settings:
            raise UsageError(f"{file} describes labels with keypoints. Only boxes and outlines are read.")
        names = settings["names"]
        if isinstance(names, list):
            return dict(enumerate(names))
        return dict(sorted((int(key), names[key]) for key in names))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"Cannot read the names in {file}: {error}") from error
