"""COCO average precision (AP), computed by pycocotools."""

from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from jaxtrain.errors import import_extra

COCO_METRICS = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")


def pycocotools(module: str) -> Any:
    """Imports a module of pycocotools, which is an optional dependency."""
    return import_extra(f"pycocotools.{module}", "detect", "Scoring boxes")


def _make_coco_index(image_count: int, class_count: int, annotations: list[dict]) -> Any:
    coco = pycocotools("coco").COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(image_count)],
        "categories": [{"id": index} for index in range(class_count)],
        # Annotation ids start at 1, because pycocotools uses 0 to mean "unmatched".
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


def average_precision(
    images: int, classes: int, ground_truth: list[dict], detections: list[dict], kind: str = "bbox"
) -> tuple[dict[str, float], list[float | None]]:
    """Returns the COCO metrics and each class's AP. Without objects, a metric is left out and a class's AP is None.

    `images` and `classes` are counts, and the annotations' image and category ids start at 0. `kind` is "bbox" or
    "keypoints".
    """
    with redirect_stdout(StringIO()):
        evaluator = pycocotools("cocoeval").COCOeval(
            _make_coco_index(images, classes, ground_truth), _make_coco_index(images, classes, detections), kind
        )
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    names = COCO_METRICS if kind == "bbox" else COCO_METRICS[:3]
    metrics = {name: float(value) for name, value in zip(names, evaluator.stats, strict=False) if value >= 0}
    # The axes are IoU threshold, recall, class, area range (0 is all areas) and limit on the number of detections.
    per_class = evaluator.eval["precision"][..., 0, -1].mean((0, 1))
    return metrics, [value if value >= 0 else None for value in per_class.tolist()]
