"""Average precision as COCO and as VOC 2007 define it. A box's `category` must be the index of its class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrain.data.boxes.precision import average_precision, pycocotools
from jaxtrain.data.boxes.records import AnnotatedImage, corners_to_xywh
from jaxtrain.recipes.detect.inference import Detections

VOC_METRIC = "VOC_AP"
_VOC_MIN_IOU = 0.5


def coco_scores(
    records: Sequence[AnnotatedImage], detections: Sequence[Detections], class_count: int
) -> tuple[dict, list]:
    """Returns those of COCO's scores for which there are objects, and each class's AP or None."""
    annotations, results = [], []
    for image_id, (record, detected) in enumerate(zip(records, detections, strict=True)):
        annotations += _coco_annotations(image_id, record)
        results += _coco_results(image_id, detected)
    return average_precision(len(records), class_count, annotations, results)


def _coco_annotations(image_id: int, record: AnnotatedImage) -> list[dict[str, Any]]:
    return [
        {
            "image_id": image_id,
            "category_id": box.category,
            "bbox": bbox,
            "area": bbox[2] * bbox[3] if box.area is None else box.area,
            "iscrowd": box.ignored,
        }
        for box, bbox in zip(record.boxes, corners_to_xywh(record.corners()).tolist(), strict=True)
    ]


def _coco_results(image_id: int, detections: Detections) -> list[dict[str, Any]]:
    bboxes = corners_to_xywh(detections.boxes).tolist()
    return [
        {"image_id": image_id, "category_id": label, "bbox": bbox, "area": bbox[2] * bbox[3], "score": score}
        for bbox, score, label in zip(bboxes, detections.scores.tolist(), detections.labels.tolist(), strict=True)
    ]


def voc_average_precision(records: Sequence[AnnotatedImage], detections: Sequence[Detections]) -> float:
    """Returns VOC 2007's mAP: the interpolated precision at 11 recalls and an IoU of 0.5, averaged over classes."""
    matches = [_voc_matches(record, detected) for record, detected in zip(records, detections, strict=True)]
    scores, labels, is_true_positive = np.concatenate(matches).T
    order = np.argsort(-scores, kind="stable")
    labels, is_true_positive = labels[order], is_true_positive[order]

    true_labels = [box.category for record in records for box in record.boxes if not box.ignored]
    interpolated = []
    for label, object_count in zip(*np.unique(true_labels, return_counts=True), strict=True):
        true_positives = is_true_positive[labels == label].cumsum()
        precisions = true_positives / np.arange(1, len(true_positives) + 1)
        for recall_in_tenths in range(11):
            reaches_recall = 10 * true_positives >= recall_in_tenths * object_count
            interpolated.append(precisions[reaches_recall].max(initial=0))
    return float(np.mean(interpolated))


def _voc_matches(record: AnnotatedImage, detections: Detections) -> np.ndarray:
    """Returns rows (N, 3) of score, label and 1 for a true positive. Detections of difficult objects are left out."""
    detections = detections.select(np.argsort(-detections.scores, kind="stable"))
    ious = np.zeros((len(detections.boxes), 1))
    if record.boxes and len(detections.boxes):
        is_crowd = [0] * len(record.boxes)
        ious = pycocotools("mask").iou(corners_to_xywh(detections.boxes), corners_to_xywh(record.corners()), is_crowd)
        ious *= detections.labels[:, None] == [box.category for box in record.boxes]

    rows = []
    matched_boxes = set()
    for score, label, box_ious in zip(detections.scores, detections.labels, ious, strict=True):
        best_box = box_ious.argmax()
        if box_ious[best_box] < _VOC_MIN_IOU:
            rows.append((score, label, False))
        elif not record.boxes[best_box].ignored:
            rows.append((score, label, best_box not in matched_boxes))
            matched_boxes.add(best_box)
    return np.reshape(rows, (-1, 3))
