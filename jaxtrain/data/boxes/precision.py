"""COCO's average precision, by pycocotools."""

from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from jaxtrain.errors import import_extra

COCO_METRICS = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")


def pycocotools(module: str) -> Any:
    return import_extra(f"pycocotools.{module}", "detect", "Scoring boxes")


def _as_coco(images: int, classes: int, annotations: list[dict]) -> Any:
    coco = pycocotools("coco").COCO()
    coco.dataset = {
        "images": [{"id": id} for id in range(images)],
        "categories": [{"id": id} for id in range(classes)],
        "annotations": [entry | {"id": id} for id, entry in enumerate(annotations, 1)],  # It takes 0 for unmatched.
    }
    coco.createIndex()
    return coco


def average_precision(
    images: int, classes: int, true: list[dict], found: list[dict], kind: str = "bbox"
) -> tuple[dict[str, float], list[float | None]]:
    """The scores for which there are objects, and each class's AP or None. Ids count from 0. Or of `keypoints`."""
    with redirect_stdout(StringIO()):
        judge = pycocotools("cocoeval").COCOeval(*(_as_coco(images, classes, x) for x in (true, found)), kind)
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    names, per_class = COCO_METRICS[: None if kind == "bbox" else 3], judge.eval["precision"][..., 0, -1].mean((0, 1))
    scores = {name: float(value) for name, value in zip(names, judge.stats, strict=False) if value >= 0}
    return scores, [value if value >= 0 else None for value in per_class.tolist()]
