"""The scores of single frames: COCO's AP of boxes and poses, and the error in depth.

Each function takes the ground truth and the predictions as one `Objects` table for each frame.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrain.data.boxes.precision import average_precision, pycocotools
from jaxtrain.data.boxes.records import corners_to_xywh
from jaxtrain.recipes.track.objects import Objects

BOX_METRICS = ("AP", "AP50", "AP75")
_MIN_DEPTH_IOU = 0.5


def box_scores(
    ground_truth: Sequence[Objects], predictions: Sequence[Objects], class_count: int
) -> tuple[dict[str, float], list[float | None]]:
    """Returns COCO's scores of the boxes, and each class's AP or None."""
    annotations = _coco_entries(ground_truth, class_count, "score")
    results = _coco_entries(predictions, class_count, "score")
    return average_precision(len(ground_truth), class_count, annotations, results, "bbox")


def pose_scores(ground_truth: Sequence[Objects], predictions: Sequence[Objects], class_count: int) -> dict[str, float]:
    """Returns COCO's keypoint scores, named `pose_AP` and so on."""
    annotations = _coco_entries(ground_truth, class_count, "pose_score")
    results = _coco_entries(predictions, class_count, "pose_score")
    scores, _ = average_precision(len(ground_truth), class_count, annotations, results, "keypoints")
    return {f"pose_{name}": value for name, value in scores.items()}


def _coco_entries(frames: Sequence[Objects], class_count: int, score_column: str) -> list[dict[str, Any]]:
    """Converts objects to pycocotools' annotations. A region that is ignored for all classes gets one for each."""
    entries = []
    for image_id, objects in enumerate(frames):
        for index, bbox in enumerate(corners_to_xywh(objects["box"]).tolist()):
            row = objects.row(index)
            has_area = np.isfinite(row.get("area", np.nan))
            entry = {
                "image_id": image_id,
                "bbox": bbox,
                "area": row["area"] if has_area else bbox[2] * bbox[3],
                "iscrowd": int(row.get("ignored", 0)),
                "score": row.get(score_column, row.get("score")),
            }
            if "joints" in row:
                entry["keypoints"] = row["joints"].ravel().tolist()
                entry["num_keypoints"] = row["joints"][:, 2].sum()
            labels = range(class_count) if row["label"] < 0 else [int(row["label"])]
            entries += [entry | {"category_id": label} for label in labels]
    return entries


def depth_scores(ground_truth: Sequence[Objects], predictions: Sequence[Objects]) -> dict[str, float]:
    """Returns the matched objects' mean absolute depth error in metres, and the fraction of objects that are matched.

    An object is matched to the prediction of its class with the highest IoU, if that is at least 0.5.
    """
    errors: list[float] = []
    object_count = 0
    for true, predicted in zip(ground_truth, predictions, strict=True):
        true = true.select(~true["ignored"] & np.isfinite(true["depth"]))
        predicted = predicted.select(np.isfinite(predicted["depth"]))
        object_count += true.count
        if true.count and predicted.count:
            is_crowd = [0] * predicted.count
            ious = pycocotools("mask").iou(corners_to_xywh(true["box"]), corners_to_xywh(predicted["box"]), is_crowd)
            ious *= true["label"][:, None] == predicted["label"]
            differences = abs(true["depth"] - predicted["depth"][ious.argmax(1)])
            errors += differences[ious.max(1) >= _MIN_DEPTH_IOU].tolist()
    return {
        "depth_error": float(np.mean(errors)) if errors else np.nan,
        "depth_matched": len(errors) / max(object_count, 1),
    }
