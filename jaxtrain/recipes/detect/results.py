"""Writing and reading detections in COCO's results format."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.data.boxes.records import AnnotatedImage, coco_box, corners_to_xywh
from jaxtrain.data.boxes.results import entries, require_known_ids, write
from jaxtrain.errors import UsageError
from jaxtrain.recipes.detect.inference import Detections

RESULTS_FILE = "detections.json"


def to_coco_results(data: ConfigDict, image_id: int | str, detections: Detections) -> list[dict[str, Any]]:
    bboxes = corners_to_xywh(detections.boxes).round(3).tolist()
    return [
        {"image_id": image_id, "category_id": data.class_ids[label], "bbox": bbox, "score": round(score, 6)}
        for bbox, score, label in zip(bboxes, detections.scores.tolist(), detections.labels.tolist(), strict=True)
    ]


def write_results(folder: Path, results: Iterable[dict[str, Any]]) -> None:
    write(folder / RESULTS_FILE, results)


def read_results(data: ConfigDict, path: Path, records: Sequence[AnnotatedImage]) -> list[Detections]:
    """Returns each record's detections, from a file or from the folder that `predict` wrote.

    A result that has a `file_name` is matched by that, whatever its `image_id`.
    """
    if path.is_dir():
        path = path / RESULTS_FILE
    label_by_class_id = {class_id: label for label, class_id in enumerate(data.class_ids)}
    id_by_file_name = {record.name: record.id for record in records}
    rows_by_id: dict[int | str, list] = {record.id: [] for record in records}
    for where, result in entries(path):
        try:
            if "file_name" in result:
                require_known_ids(where, result, data.split, file_name=id_by_file_name, category_id=label_by_class_id)
                image_id = id_by_file_name[result["file_name"]]
            else:
                require_known_ids(where, result, data.split, image_id=rows_by_id, category_id=label_by_class_id)
                image_id = result["image_id"]
            box = coco_box(where, result["bbox"], label_by_class_id[result["category_id"]])
            rows_by_id[image_id].append((*box.corners, float(result["score"]), box.category))
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{where} is not in COCO's format ({error!r}).") from error
    return [Detections.from_rows(rows) for rows in rows_by_id.values()]
