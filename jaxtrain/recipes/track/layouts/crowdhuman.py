"""CrowdHuman's layout. Its boxes are the whole bodies'."""

from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.boxes.records import coco_box, require_image
from jaxtrain.data.text import read_lines
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track.layouts.mot import CATEGORIES
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Video
from jaxtrain.recipes.track.objects import Objects

LAYOUT = "CrowdHuman: annotation_{0}.odgt and Images/"


def locate(root: Path, split: str) -> Path | None:
    return file if (file := root / f"annotation_{split}.odgt").is_file() else None


def read(config: ConfigDict, root: Path, split: str, file: Path, training: bool) -> Dataset:
    """An image's id is its place in the file, from 1."""
    own = root / f"CrowdHuman_{split}" / "Images"
    folder, videos = own if own.is_dir() else root / "Images", list[Video]()
    for where, entry in read_lines(file):
        try:
            image = require_image(where, folder / f"{entry['ID']}.jpg")
            boxes = [coco_box(where, box["fbox"], 0).corners for box in entry["gtboxes"]]
            crowds = [box["tag"] != "person" or box.get("extra", {}).get("ignore") == 1 for box in entry["gtboxes"]]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{where} is not as CrowdHuman has it ({error!r}).") from error
        objects = Objects.labelled(boxes, ignored=crowds, crowd=crowds)
        videos.append(Video(image.stem, [Frame(1, image, objects, len(videos) + 1)]))
    return Dataset("crowdhuman", str(file), CATEGORIES, videos)
