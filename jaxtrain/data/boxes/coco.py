"""The COCO annotation format: one JSON file for each split."""

from pathlib import Path
from typing import Any

from jaxtrain.data.boxes.records import AnnotatedImage, Listing, coco_box, require_image, require_upright
from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError

LAYOUT = "annotations/instances_{0}.json with the images in {0}/"
# The paths below are tried in order, with the split's name in place of {}.
_ANNOTATION_FILES = (
    "annotations/instances_{}2017.json",
    "annotations/instances_{}.json",
    "annotations/{}.json",
    "annotations/image_info_{}2017.json",
    "{}/_annotations.coco.json",
)
_IMAGE_FOLDERS = (
    "{}2017",
    "images/{}2017",
    "images/{}",
    "WIDER_{}/images",
    "CrowdHuman_{}/Images",
    "{}",
    "images",
    "v1.0-trainval",
    "v1.0-test",
    "v1.0-mini",
    ".",
)


def locate(root: Path, split: str) -> Path | None:
    """Returns a split's annotation file, or None."""
    candidates = (root / template.format(split) for template in _ANNOTATION_FILES)
    return next(filter(Path.is_file, candidates), None)


def read(root: Path, split: str, file: Path) -> Listing:
    return parse(root, split, file, read_json(file))


def parse(root: Path, split: str, file: Path, content: Any) -> Listing:
    """Returns the listing in the decoded `content` of an annotation file. An error names the faulty entry."""
    where = str(file)
    try:
        categories = {int(entry["id"]): str(entry["name"]) for entry in content["categories"]}
        images: dict[Any, AnnotatedImage] = {}
        for index, entry in enumerate(content["images"]):
            where = f"{file}, images[{index}]"
            name = entry["file_name"].replace("\\", "/")
            if index == 0:
                folder = _find_image_folder(root, split, name)
            size = int(entry.get("height", 0)), int(entry.get("width", 0))
            image = AnnotatedImage(
                entry["id"], name, require_image(where, folder / name), [], size if all(size) else None
            )
            if image.id in images:
                raise UsageError(f"{where}: an earlier image has the id {image.id} too.")
            images[image.id] = image

        for index, entry in enumerate(content.get("annotations", [])):
            where = f"{file}, annotations[{index}]"
            category = int(entry["category_id"])
            if category not in categories:
                raise UsageError(f"{where}: the category_id {entry['category_id']!r} is unknown.")
            if entry["image_id"] not in images:
                raise UsageError(f"{where}: the image_id {entry['image_id']!r} is unknown.")
            if isinstance(attributes := entry.get("attributes"), dict):
                require_upright(where, attributes.get("rotation"))
            is_crowd = bool(int(entry.get("iscrowd", 0)))
            box = coco_box(where, entry["bbox"], category, is_crowd, entry.get("area"))
            images[entry["image_id"]].boxes.append(box)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UsageError(f"{where} is not in COCO's format ({error!r}).") from error
    return Listing(list(images.values()), dict(sorted(categories.items())))


def _find_image_folder(root: Path, split: str, first_image: str) -> Path:
    """Returns the first of the usual folders that holds the image or, failing that, the first that exists."""
    split = split.removesuffix("-dev")  # The images of COCO's test-dev are a subset of test.
    candidates = (root / template.format(split) for template in _IMAGE_FOLDERS)
    folders = list(filter(Path.is_dir, candidates))
    return next((folder for folder in folders if (folder / first_image).is_file()), folders[0])
