"""Average precision: COCO's, by pycocotools, and that of VOC 2007. A box's category is its class's place."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.data.boxes.precision import average_precision, pycocotools
from jaxtrain.data.boxes.records import Annotated, rectangles
from jaxtrain.recipes.detect.inference import Detections

VOC_METRIC = "VOC_AP"


def coco_scores(truths: Sequence[Annotated], found: Sequence[Detections], classes: int) -> tuple[dict, list]:
    """The scores for which there are objects, and each class's AP or None."""
    true, predicted = list[dict](), list[dict]()
    for id, (image, ours) in enumerate(zip(truths, found, strict=True)):
        for box, bbox in zip(image.boxes, rectangles(image.corners()).tolist(), strict=True):
            area = bbox[2] * bbox[3] if box.area is None else box.area
            true.append(
                {"image_id": id, "category_id": box.category, "bbox": bbox, "area": area, "iscrowd": box.ignored}
            )
        for bbox, score, label in zip(rectangles(ours.boxes).tolist(), *(x.tolist() for x in ours[1:]), strict=True):
            predicted.append(
                {"image_id": id, "category_id": label, "bbox": bbox, "area": bbox[2] * bbox[3], "score": score}
            )
    return average_precision(len(truths), classes, true, predicted)


def voc_score(truths: Sequence[Annotated], found: Sequence[Detections]) -> float:
    """The mean over the classes of the precision at 11 recalls, for an IoU of 0.5."""
    outcomes = np.concatenate([_voc_outcomes(*pair) for pair in zip(truths, found, strict=True)])
    outcomes = outcomes[np.argsort(-outcomes[:, 0], kind="stable")]
    wanted, precisions = [box.category for image in truths for box in image.boxes if not box.ignored], []
    for label, count in zip(*np.unique(wanted, return_counts=True), strict=True):
        hits = outcomes[outcomes[:, 1] == label, 2].cumsum()
        precision = hits / np.arange(1, len(hits) + 1)
        precisions += [precision[10 * hits >= tenths * count].max(initial=0) for tenths in range(11)]
    return float(np.mean(precisions))


def _voc_outcomes(image: Annotated, found: Detections) -> np.ndarray:
    """(N, 3): the score, the label and whether it is a hit, without the detections of difficult objects."""
    found, rows, taken = found.only(np.argsort(-found.scores, kind="stable")), [], set()
    overlaps = np.zeros((len(found.boxes), 1))
    if image.boxes and len(found.boxes):
        overlaps = pycocotools("mask").iou(rectangles(found.boxes), rectangles(image.corners()), [0] * len(image.boxes))
        overlaps *= found.labels[:, None] == [box.category for box in image.boxes]
    for score, label, row in zip(found.scores, found.labels, overlaps, strict=True):
        if row[best := row.argmax()] < 0.5:
            rows.append((score, label, 0))
        elif not image.boxes[best].ignored:
            rows.append((score, label, best not in taken))
            taken.add(best)
    return np.reshape(rows, (-1, 3))
