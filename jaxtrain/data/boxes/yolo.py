"""YOLO's text files: for each object a class number, and a centre and size as shares of the image's."""

from pathlib import Path

import numpy as np

from jaxtrain.data.boxes.records import Annotated, Box, Listing, checked_box
from jaxtrain.data.images import by_stem
from jaxtrain.data.text import read_text
from jaxtrain.errors import UsageError, import_extra, some

LAYOUT = "images/{0}/ with labels/{0}/"
_FOLDERS = ("{kind}/{split}", "{kind}/{split}2017", "{split}/{kind}")
_NAMES = "classes.txt"
_NAME_FILES = (
    ("data.yaml",),
    ("[!.]*.yaml", "[!.]*.yml"),
    ("obj.names", *(folder + _NAMES for folder in ("", "labels/", "labels/*/", "*/labels/"))),
)
_FARTHEST = 1.5  # A box may leave the image, but a larger number is one in pixels.


def _folders(root: Path, split: str, kind: str) -> list[Path]:
    return [root / form.format(kind=kind, split=split) for form in _FOLDERS]


def locate(root: Path, split: str) -> Path | None:
    return next(filter(Path.is_dir, _folders(root, split, "images")), None)


def read(root: Path, split: str, folder: Path) -> Listing:
    """An image without a file of labels has no objects. Without names, the classes are the numbers that occur."""
    labels = _folders(root, split, "labels")[_folders(root, split, "images").index(folder)]
    names, images = _class_names(root), []
    pictures, files = by_stem(folder), by_stem(labels, (".txt",))
    files.pop(Path(_NAMES).stem, None)
    if alone := [str(file) for stem, file in files.items() if stem not in pictures]:
        raise UsageError(f"{folder} has no image for {some(alone)}.")
    for stem, path in pictures.items():
        lines = enumerate(read_text(files[stem]).splitlines() if stem in files else [], 1)
        boxes = [_box(f"{files[stem]}, line {number}", line, names) for number, line in lines if line.strip()]
        images.append(Annotated(stem, path.relative_to(folder).as_posix(), path, boxes, relative=True))
    numbers = sorted({box.category for image in images for box in image.boxes})
    return Listing(images, names or {number: str(number) for number in numbers})


def _box(where: str, line: str, names: dict[int, str]) -> Box:
    """Of an outline, which is three points or more, the box round it."""
    try:
        number, *values = map(float, line.split())
        points = np.reshape(values, (-1, 2))
    except ValueError:
        points = np.empty((0, 2))
    if len(points) < 2 or not number.is_integer() or number < 0:
        raise UsageError(
            f"{where}: {line.strip()[:80]!r} is not a class number, a centre x and y, a width and a height."
        )
    if np.abs(points).max() > _FARTHEST:
        raise UsageError(f"{where}: {np.abs(points).max():g} is no share of the image. Divide pixels by its size.")
    if names and number not in names:
        raise UsageError(f"{where}: the class {number:g} is unknown. There are names for {min(names)} to {max(names)}.")
    low, high = (points.min(0), points.max(0)) if len(points) > 2 else points[0] + [-points[1] / 2, points[1] / 2]
    return checked_box(where, [*low, *high], int(number))


def _class_names(root: Path) -> dict[int, str]:
    """From the files of the first kind that has any, which must agree."""
    for patterns in _NAME_FILES:
        files = sorted(file for pattern in patterns for file in root.glob(pattern))
        if found := {file: names for file in files if (names := _names_in(file))}:
            first, *others = found.values()
            if any(names != first for names in others):
                raise UsageError(f"{some(map(str, found))} name different classes. Keep one.")
            return first
    return {}


def _names_in(file: Path) -> dict[int, str]:
    if file.suffix not in (".yaml", ".yml"):
        return dict(enumerate(map(str.strip, read_text(file).strip().splitlines())))
    yaml = import_extra("yaml", "detect", f"Reading {file}")
    try:
        settings = yaml.load(read_text(file), yaml.BaseLoader)  # As text, or a class `no` would turn into False.
        if not isinstance(settings, dict) or "names" not in settings:
            return {}
        if "kpt_shape" in settings:
            raise UsageError(f"{file} describes labels with keypoints. Only boxes and outlines are read.")
        names = settings["names"]
        return dict(enumerate(names) if isinstance(names, list) else sorted((int(key), names[key]) for key in names))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"Cannot read the names in {file}: {error}") from error
