"""Listing a split in whichever format the data has, and mapping its categories to a model's classes."""

from functools import partial
from pathlib import Path
from types import ModuleType

from ml_collections import ConfigDict

from jaxtrain.data import scenes
from jaxtrain.data.boxes import coco, labelme, voc, yolo
from jaxtrain.data.boxes.records import AnnotatedImage, Box, Generated, Listing
from jaxtrain.data.boxes.yolo_files import YAML_SUFFIXES
from jaxtrain.data.splits import holdout_split_indices, needs_holding_out, resolve_split_name
from jaxtrain.errors import NothingToScore, UsageError

# Each module has `LAYOUT` for error messages, `locate(root, split)`, and `read(root, split, located_path)`.
FORMATS = {"coco": coco, "voc": voc, "yolo": yolo, "labelme": labelme}
_CVAT_SUBSET = "default"  # CVAT exports a task under this name, unless it was given another.


def list_split(data: ConfigDict, split: str) -> Listing:
    """Lists the first `data.limit` images of a split. A name such as `A+B` concatenates several splits."""
    if data.root:
        listing = _concatenate([_list_on_disk(data, part) for part in split.split("+")])
    else:
        listing = _list_generated(data, split)
    return listing._replace(images=listing.images[: data.limit or None])


def _list_generated(data: ConfigDict, split: str) -> Listing:
    training = split == data.train_split
    images = []
    for index in range(data.generated.train if training else data.generated.test):
        scene = Generated((training, index), data.generated.size)
        _, all_corners, labels = scene.draw()
        boxes = [Box(corners.tolist(), 1 + int(label)) for corners, label in zip(all_corners, labels, strict=True)]
        images.append(AnnotatedImage(index, f"{index:05d}.png", scene, boxes, (scene.side, scene.side)))
    return Listing(images, dict(enumerate(scenes.SHAPES, 1)))


def _list_on_disk(data: ConfigDict, split: str) -> Listing:
    """Lists one split. If the data has only the training split, `data.val_share` of that is held out."""
    root = Path(data.root).expanduser()
    if not (root.is_dir() or (root.is_file() and root.suffix.lower() in YAML_SUFFIXES)):
        raise UsageError(f"There is no folder or YAML file {root}.")
    locate = partial(_locate, data, root)
    concatenates_splits = "+" in data.train_split or "+" in data.split
    if concatenates_splits or not needs_holding_out(data, split, locate):
        return _read_split(data, root, resolve_split_name(split, locate, data.train_split) or split)
    listing = _read_split(data, root, data.train_split)
    indices = holdout_split_indices([image.name for image in listing.images], data, split)
    return listing._replace(images=[listing.images[index] for index in indices])


def _allowed_formats(data: ConfigDict) -> dict[str, ModuleType]:
    return {name: reader for name, reader in FORMATS.items() if data.format in (name, "auto")}


def _locate(data: ConfigDict, root: Path, split: str) -> tuple[ModuleType, str, Path] | None:
    """Returns the module of the first format that finds the split, its name there, and the path that it finds."""
    for name in (split, *([_CVAT_SUBSET] if split == "train" else [])):
        for reader in _allowed_formats(data).values():
            if path := reader.locate(root, name):
                return reader, name, path
    return None


def _read_split(data: ConfigDict, root: Path, split: str) -> Listing:
    located = _locate(data, root, split)
    if not located:
        layouts = [f"{name.upper()}: {reader.LAYOUT.format(split)}" for name, reader in _allowed_formats(data).items()]
        raise NothingToScore(f"{root} has no split {split!r}. It would be, in {'; '.join(layouts)}.")
    reader, name, path = located
    listing = reader.read(root, name, path)
    if not listing.images:
        raise UsageError(f"{path} has no images.")
    return listing if reader is coco else _assign_integer_ids(listing)


def overlaps_training_split(data: ConfigDict, images: list[AnnotatedImage]) -> bool:
    """Returns whether any of the images is also in the training split, as those of `val` are in VOC's `trainval`."""
    if data.split == data.train_split:
        return True
    if not data.root:
        return False
    try:
        training_files = {image.file for image in list_split(data, data.train_split).images}
    except UsageError:  # Data that is only evaluated needs no training split.
        return False
    return any(image.file in training_files for image in images)


def image_ids(stems: list[str]) -> list[int]:
    """Returns the file stems as integers if they are distinct numbers, as in COCO, and otherwise 1, 2, ..."""
    numbers = [int(stem) for stem in stems if stem.isdecimal()]
    return numbers if len(set(numbers)) == len(stems) else list(range(1, len(stems) + 1))


def _assign_integer_ids(listing: Listing) -> Listing:
    ids = image_ids([str(image.id) for image in listing.images])
    images = [image._replace(id=image_id) for image, image_id in zip(listing.images, ids, strict=True)]
    return listing._replace(images=images)


def _concatenate(parts: list[Listing]) -> Listing:
    """Joins listings. Categories and images are renumbered from 1 if their ids clash."""
    categories = dict(sorted(entry for part in parts for entry in part.categories.items()))
    an_id_has_two_names = any(part.categories.items() - categories.items() for part in parts)
    if an_id_has_two_names:
        names = sorted({name for part in parts for name in part.categories.values()})
        categories = dict(enumerate(names, 1))
        id_by_name = {name: new_id for new_id, name in categories.items()}
        images = []
        for part in parts:
            new_ids = {old_id: id_by_name[name] for old_id, name in part.categories.items()}
            images += _remap_categories(part.images, new_ids)
    else:
        images = [image for part in parts for image in part.images]
    if len({image.id for image in images}) < len(images):
        images = [image._replace(id=image_id) for image_id, image in enumerate(images, 1)]
    return Listing(images, categories)


def with_class_indices(listing: Listing, data: ConfigDict) -> list[AnnotatedImage]:
    """Returns the images with each box's category replaced by its index in `data.classes`.

    Categories are matched by name. Among classes of the same name, `data.class_ids` decides.
    """
    names_and_ids = list(zip(data.classes, data.class_ids, strict=True))
    class_indices = {}
    for category_id, name in listing.categories.items():
        if (name, category_id) in names_and_ids:
            class_indices[category_id] = names_and_ids.index((name, category_id))
        elif name in data.classes:
            class_indices[category_id] = data.classes.index(name)
    for image in listing.images:
        for box in image.boxes:
            if box.category not in class_indices:
                raise UsageError(
                    f"{image.file} has a box of the unknown category {listing.categories[box.category]!r}, "
                    "which is not in data.classes."
                )
    return _remap_categories(listing.images, class_indices)


def _remap_categories(images: list[AnnotatedImage], new_ids: dict[int, int]) -> list[AnnotatedImage]:
    return [
        image._replace(boxes=[box._replace(category=new_ids[box.category]) for box in image.boxes]) for image in images
    ]
