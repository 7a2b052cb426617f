"""COCO's JSON files."""

from pathlib import Path
from typing import Any

from jaxtrain.data.boxes.records import Annotated, Listing, coco_box, require_image
from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError

_FILES = (
    *("annotations/instances_{}2017.json", "annotations/instances_{}.json", "annotations/{}.json"),
    *("annotations/image_info_{}2017.json", "{}/_annotations.coco.json"),
)
_IMAGES: tuple[str, ...] = (
    "{}2017",
    "images/{}2017",
    "images/{}",
    "WIDER_{}/images",
    "CrowdHuman_{}/Images",
    "{}",
    "images",
)
_IMAGES += ("v1.0-trainval", "v1.0-test", "v1.0-mini", ".")
LAYOUT = "annotations/instances_{0}.json with the images in {0}/"


def locate(root: Path, split: str) -> Path | None:
    return next((path for form in _FILES if (path := root / form.format(split)).is_file()), None)


def read(root: Path, split: str, file: Path) -> Listing:
    return parse(root, split, file, read_json(file))


def parse(root: Path, split: str, file: Path, content: Any) -> Listing:
    folders = [path for form in _IMAGES if (path := root / form.format(split.removesuffix("-dev"))).is_dir()]
    where = str(file)
    try:
        categories = {int(entry["id"]): str(entry["name"]) for entry in content["categories"]}
        images: dict[Any, Annotated] = {}
        for number, entry in enumerate(content["images"]):
            where, name = f"{file}, images[{number}]", entry["file_name"].replace("\\", "/")
            if not number:
                folder = next((path for path in folders if (path / name).is_file()), folders[0])
            size = int(entry.get("height", 0)), int(entry.get("width", 0))
            image = Annotated(entry["id"], name, require_image(where, folder / name), [], size if all(size) else None)
            if images.setdefault(image.id, image) is not image:
                raise UsageError(f"{where}: an earlier image has the id {image.id} too.")
        for number, entry in enumerate(content.get("annotations", [])):
            where, category = f"{file}, annotations[{number}]", int(entry["category_id"])
            if category not in categories or entry["image_id"] not in images:
                key = "image_id" if category in categories else "category_id"
                raise UsageError(f"{where}: the {key} {entry[key]!r} is unknown.")
            box = coco_box(where, entry["bbox"], category, bool(int(entry.get("iscrowd", 0))), entry.get("area"))
            images[entry["image_id"]].boxes.append(box)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UsageError(f"{where} is not as COCO has it ({error!r}).") from error
    return Listing(list(images.values()), dict(sorted(categories.items())))
