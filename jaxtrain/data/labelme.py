"""The JSON files that LabelMe saves, one beside each image."""

from pathlib import Path
from typing import Any

from jaxtrain.data.images import list_files
from jaxtrain.data.text import read_json

IGNORED, BACKGROUND = "__ignore__", "_background_"  # These labels are no objects.


def read_labelme_files(folder: Path) -> dict[Path, Any]:
    """Returns the content of those JSON files in a folder that hold shapes, without their copy of the image."""
    contents = ((file, read_json(file)) for file in list_files(folder, (".json",)))
    return {file: x | {"imageData": None} for file, x in contents if isinstance(x, dict) and "shapes" in x}
