"""Finding a split in whichever layout the data has, and numbering its classes as a model does."""

from functools import partial
from pathlib import Path
from types import ModuleType

from ml_collections import ConfigDict

from jaxtrain.data import scenes
from jaxtrain.data.boxes import coco, voc, yolo
from jaxtrain.data.boxes.records import Annotated, Box, Generated, Listing
from jaxtrain.data.splits import (
    needs_holding_out,
    share_of_training_split,
    stored_split,
)
from jaxtrain.errors import NothingToScore, UsageError

FORMATS = {"coco": coco, "voc": voc, "yolo": yolo}


def list_split(data: ConfigDict, split: str) -> Listing:
    """`A+B` is both splits together. Only the first `data.limit` images are kept."""
    listing = _joined([_on_disk(data, part) for part in split.split("+")]) if data.root else _generated(data, split)
    return listing._replace(images=listing.images[: data.limit or None])


def _generated(data: ConfigDict, split: str) -> Listing:
    training, images = split == data.train_split, []
    for number in range(data.generated.train if training else data.generated.test):
        scene = Generated((training, number), data.generated.size)
        boxes = [Box(corners.tolist(), 1 + int(label)) for corners, label in zip(*scene.draw()[1:], strict=True)]
        images.append(Annotated(number, f"{number:05d}.png", scene, boxes, (scene.side, scene.side)))
    return Listing(images, dict(enumerate(scenes.SHAPES, 1)))


def _on_disk(data: ConfigDict, split: str) -> Listing:
    """If the data has only the training split, `data.val_share` of that is held out."""
    if not (root := Path(data.root).expanduser()).is_dir():
        raise UsageError(f"There is no folder {root}.")
    locate = partial(_locate, data, root)
    if "+" in data.train_split + data.split or not needs_holding_out(data, split, locate):
        return _read_split(data, root, stored_split(split, locate, data.train_split) or split)
    listing = _read_split(data, root, data.train_split)
    chosen = share_of_training_split([image.name for image in listing.images], data, split)
    return listing._replace(images=[listing.images[index] for index in chosen])


def _formats(data: ConfigDict) -> dict[str, ModuleType]:
    return {name: layout for name, layout in FORMATS.items() if data.format in (name, "auto")}


def _locate(data: ConfigDict, root: Path, split: str) -> tuple[ModuleType, Path] | None:
    return next(((layout, found) for layout in _formats(data).values() if (found := layout.locate(root, split))), None)


def _read_split(data: ConfigDict, root: Path, split: str) -> Listing:
    if not (located := _locate(data, root, split)):
        expected = "; ".join(
            f"{name.upper()}: {layout.LAYOUT.format(split)}" for name, layout in _formats(data).items()
        )
        raise NothingToScore(f"{root} has no split {split!r}. It would be, in {expected}.")
    layout, found = located
    if not (listing := layout.read(root, split, found)).images:
        raise UsageError(f"{found} has no images.")
    return _with_numbered_images(listing) if layout is not coco else listing


def shares_images(data: ConfigDict, images: list[Annotated]) -> bool:
    """Whether any of the images is also in the training split, as those of `val` are in VOC's `trainval`."""
    if data.split == data.train_split or not data.root:
        return data.split == data.train_split
    try:
        return not {image.file for image in list_split(data, data.train_split).images}.isdisjoint(
            x.file for x in images
        )
    except UsageError:  # Data that is only evaluated needs no training split.
        return False


def image_ids(stems: list[str]) -> list[int]:
    """The files' numbers if their names are distinct numbers, as COCO's are, and otherwise their places from 1."""
    numbers = [int(stem) for stem in stems if stem.isdecimal()]
    return numbers if len(set(numbers)) == len(stems) else list(range(1, len(stems) + 1))


def _with_numbered_images(listing: Listing) -> Listing:
    ids = image_ids([str(image.id) for image in listing.images])
    return listing._replace(images=[image._replace(id=id) for image, id in zip(listing.images, ids, strict=True)])


def _joined(parts: list[Listing]) -> Listing:
    categories = dict(sorted(entry for part in parts for entry in part.categories.items()))
    if any(part.categories.items() - categories.items() for part in parts):  # One id has two names.
        categories = dict(enumerate(sorted({name for part in parts for name in part.categories.values()}), 1))
        ids = {name: id for id, name in categories.items()}
        parts = [_renumbered(part, {id: ids[name] for id, name in part.categories.items()}) for part in parts]
    images = [image for part in parts for image in part.images]
    if len({image.id for image in images}) < len(images):
        images = [image._replace(id=number) for number, image in enumerate(images, 1)]
    return Listing(images, categories)


def with_class_indices(listing: Listing, data: ConfigDict) -> list[Annotated]:
    """Each box's category becomes its place in `data.classes`: by name and, among equal names, by id."""
    known = list(zip(data.classes, data.class_ids, strict=True))
    places = {
        id: known.index((name, id)) if (name, id) in known else data.classes.index(name)
        for id, name in listing.categories.items()
        if name in data.classes
    }
    for image in listing.images:
        if strange := [listing.categories[box.category] for box in image.boxes if box.category not in places]:
            raise UsageError(
                f"{image.file} has a box of the unknown category {strange[0]!r}, which is not in data.classes."
            )
    return _renumbered(listing, places).images


def _renumbered(listing: Listing, new: dict[int, int]) -> Listing:
    images = [x._replace(boxes=[box._replace(category=new[box.category]) for box in x.boxes]) for x in listing.images]
    return listing._replace(images=images)
