"""Detections as COCO's results format has them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.boxes.records import Annotated, coco_box, rectangles
from jaxtrain.data.boxes.results import entries, require_known, write
from jaxtrain.errors import UsageError
from jaxtrain.recipes.detect.inference import Detections

FILE = "detections.json"


def as_results(data: ConfigDict, image_id: int | str, found: Detections, **more: Any) -> list[dict[str, Any]]:
    boxes = rectangles(found.boxes).round(3).tolist()
    return [
        {"image_id": image_id, "category_id": data.class_ids[label], "bbox": box, "score": round(score, 6), **more}
        for box, score, label in zip(boxes, found.scores.tolist(), found.labels.tolist(), strict=True)
    ]


def write_results(folder: Path, results: Iterable[dict[str, Any]]) -> None:
    write(folder / FILE, results)


def read_results(data: ConfigDict, path: Path, images: Sequence[Annotated]) -> list[Detections]:
    """For each of the images, from a file or from the folder that `predict` wrote. A `file_name` wins over an id."""
    path, places = path / FILE if path.is_dir() else path, {id: place for place, id in enumerate(data.class_ids)}
    rows: dict[int | str, list] = {image.id: [] for image in images}
    ids = {image.name: image.id for image in images}
    for where, result in entries(path):
        try:
            named = "file_name" in result
            known: dict[str, Any] = {"file_name": ids} if named else {"image_id": rows}
            require_known(where, result, data.split, **known, category_id=places)
            box = coco_box(where, result["bbox"], places[result["category_id"]])
            rows[ids[result["file_name"]] if named else result["image_id"]].append(
                (*box.corners, float(result["score"]), box.category)
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{where} is not as COCO has it ({error!r}).") from error
    return list(map(from_rows, rows.values()))


def from_rows(rows: Sequence[Sequence[float]]) -> Detections:
    """Each is x1, y1, x2, y2, the score and the label."""
    table = np.reshape(rows, (-1, 6))
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))
