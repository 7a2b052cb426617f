"""CrowdHuman's layout. The full-body boxes are the ones that are read."""

from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.boxes.records import coco_box, require_image
from jaxtrain.data.text import read_json_lines
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track.layouts.mot import CATEGORIES
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Video
from jaxtrain.recipes.track.objects import Objects

LAYOUT = "CrowdHuman: annotation_{0}.odgt and Images/"


def locate(root: Path, split: str) -> Path | None:
    """Returns the split's annotation file, if there is one."""
    file = root / f"annotation_{split}.odgt"
    return file if file.is_file() else None


def read(config: ConfigDict, root: Path, split: str, file: Path, training: bool) -> Dataset:
    """Reads each image as a video of one frame. Its id is its position in the file, from 1."""
    folder = root / f"CrowdHuman_{split}" / "Images"
    if not folder.is_dir():
        folder = root / "Images"
    videos = []
    for image_id, (where, entry) in enumerate(read_json_lines(file), 1):
        try:
            image = require_image(where, folder / f"{entry['ID']}.jpg")
            boxes = [coco_box(where, box["fbox"], 0).corners for box in entry["gtboxes"]]
            is_crowd = [box["tag"] != "person" or box.get("extra", {}).get("ignore") == 1 for box in entry["gtboxes"]]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{where} is not in CrowdHuman's format ({error!r}).") from error
        objects = Objects.from_labels(boxes, ignored=is_crowd, crowd=is_crowd)
        videos.append(Video(image.stem, [Frame(1, image, objects, image_id)]))
    return Dataset("crowdhuman", str(file), CATEGORIES, videos)
