"""The benchmarks' scores: tracks by trackeval, boxes and poses by pycocotools; and the error in depth."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.boxes.precision import average_precision, pycocotools
from jaxtrain.data.boxes.records import rectangles
from jaxtrain.errors import NothingToScore, import_extra
from jaxtrain.recipes.track.layouts import kitti
from jaxtrain.recipes.track.layouts.records import Dataset, Results, write_rows
from jaxtrain.recipes.track.objects import Objects

TRACK_METRICS = ("MOTA", "IDF1", "HOTA")
_COUNTS = {"false_positives": "CLR_FP", "misses": "CLR_FN", "id_switches": "IDSW"}
_QUIET, _DISTRACTOR = {"PRINT_CONFIG": False}, 8
Cases = list[dict[str, str | float]]


def trackeval() -> Any:
    return import_extra("trackeval", "track", "Scoring tracks")


def _write(path: Path, frames: Iterable[Iterable[Sequence[Any]]], first: int, separator: str) -> None:
    """trackeval needs frames without gaps, and takes memory in proportion to the largest id. -1 is none."""
    ids, rows = dict[Any, int](), []
    for number, own in enumerate(frames, first):
        rows += [
            (number, ids.setdefault(id if isinstance(id, tuple) or id >= 0 else object(), len(ids)), *rest)
            for id, *rest in own
        ]
    write_rows(path, rows, separator)


def _as_mot(objects: Objects, label: int) -> list[tuple]:
    """One class's, as pedestrians, and its ignored ones as distractors."""
    objects = objects.only(objects["label"] == label)
    kinds = np.where(objects.get("ignored", np.zeros(objects.count)), _DISTRACTOR, 1)
    ids = objects["id"].tolist()
    ids = [id if ids.index(id) == row else (id, row) for row, id in enumerate(ids)]
    return [(id, *box, 1, kind) for id, box, kind in zip(ids, rectangles(objects["box"]), kinds, strict=True)]


def _sequences(dataset: Dataset, results: Results, folder: Path) -> Iterator[tuple[str, str, dict]]:
    """For each video and class, its data once the benchmark's rules have been applied."""
    places = {"GT_FOLDER": str(folder), "TRACKERS_FOLDER": str(folder), "TRACKERS_TO_EVAL": ["ours"]} | _QUIET
    tracks, datasets = folder / "ours" / "data" / "0.txt", trackeval().datasets
    for video, found in zip(dataset.videos, results, strict=True):
        if dataset.layout == "kitti":
            _write(folder / "label_02" / "0.txt", (frame.rows for frame in video.frames), 0, " ")
            rows = [
                [((x[0], x[1]) if x[0] >= 0 else x[0], *x[1:]) for x in kitti.result_rows(dataset, objects)]
                for objects in found
            ]
            _write(tracks, rows, 0, " ")
            write_rows(folder / "evaluate_tracking.seqmap.training", [(0, "empty", 0, len(found))], " ")
            judge = datasets.Kitti2DBox(
                places | {"SPLIT_TO_EVAL": "training", "CLASSES_TO_EVAL": ["car", "pedestrian"]}
            )
            raw = judge.get_raw_seq_data("ours", "0")
            yield from ((video.name, name, judge.get_preprocessed_seq_data(raw, name)) for name in judge.class_list)
            continue
        for label, name in zip(dataset.labels, dataset.categories.values(), strict=True):
            _write(folder / "0" / "gt" / "gt.txt", (x.rows or _as_mot(x.objects, label) for x in video.frames), 1, ",")
            _write(tracks, (_as_mot(objects, label) for objects in found), 1, ",")
            benchmark = "MOT20" if video.name.startswith("MOT20") else "MOT17"
            judge = datasets.MotChallenge2DBox(
                places | {"BENCHMARK": benchmark, "SKIP_SPLIT_FOL": True, "SEQ_INFO": {"0": len(found)}}
            )
            yield video.name, name, judge.get_preprocessed_seq_data(judge.get_raw_seq_data("ours", "0"), "pedestrian")


def track_scores(dataset: Dataset, results: Results) -> tuple[dict[str, float], Cases]:
    """Over all videos and classes, and each class's MOTA if there are several; and all for each video and class."""
    judges = [
        trackeval().metrics.CLEAR(dict(_QUIET)),
        trackeval().metrics.Identity(dict(_QUIET)),
        trackeval().metrics.HOTA(),
    ]

    def combined(parts: Sequence[list[dict]]) -> dict[str, float]:
        fields: dict[str, Any] = {}
        for place, judge in enumerate(judges):
            fields |= judge.combine_sequences({number: part[place] for number, part in enumerate(parts)})
        return {name: float(np.mean(fields[_COUNTS.get(name, name)])) for name in (*TRACK_METRICS, *_COUNTS)}

    with tempfile.TemporaryDirectory() as scratch:
        rated = [
            (video, name, [judge.eval_sequence(data) for judge in judges])
            for video, name, data in _sequences(dataset, results, Path(scratch))
            if data["num_gt_dets"] or data["num_tracker_dets"]
        ]
    if not rated:
        raise NothingToScore(f"{dataset.origin} has no objects that its benchmark scores.")
    scores, classes = combined([x[2] for x in rated]), dict.fromkeys(x[1] for x in rated)
    for name in classes if len(dataset.labels) > 1 else ():
        scores[f"MOTA_{name}"] = combined([x[2] for x in rated if x[1] == name])["MOTA"]
    return scores, [{"video": video, "class": name, **combined([own])} for video, name, own in rated]


def _annotations(tables: Sequence[Objects], classes: int, score: str) -> list[dict[str, Any]]:
    entries = []
    for image, objects in enumerate(tables):
        for row, box in enumerate(rectangles(objects["box"]).tolist()):
            own = {name: column[row] for name, column in objects.items()}
            area = own["area"] if np.isfinite(own.get("area", np.nan)) else box[2] * box[3]
            entry = {"image_id": image, "bbox": box, "area": area, "iscrowd": int(own.get("ignored", 0))}
            entry |= {"score": own.get(score, own.get("score"))}
            if "joints" in own:
                entry |= {"keypoints": own["joints"].ravel().tolist(), "num_keypoints": own["joints"][:, 2].sum()}
            entries += [
                entry | {"category_id": x} for x in (range(classes) if own["label"] < 0 else [int(own["label"])])
            ]
    return entries


def precision(
    true: Sequence[Objects], found: Sequence[Objects], classes: int, poses: bool = False
) -> tuple[dict, list]:
    """COCO's scores of boxes, or of poses, and each class's AP or None."""
    entries = (_annotations(tables, classes, "pose_score" if poses else "score") for tables in (true, found))
    scores, per_class = average_precision(len(true), classes, *entries, "keypoints" if poses else "bbox")  # type: ignore[call-arg,arg-type]
    return {"pose_" * poses + name: value for name, value in scores.items()}, per_class


def depth_scores(true: Sequence[Objects], found: Sequence[Objects]) -> dict[str, float]:
    """The mean error in metres of the objects that a box of their class overlaps by half, and their share."""
    errors, count = list[float](), 0
    for objects, ours in zip(true, found, strict=True):
        objects = objects.only(~objects["ignored"] & np.isfinite(objects["depth"]))
        count, ours = count + objects.count, ours.only(np.isfinite(ours["depth"]))
        if objects.count and ours.count:
            overlaps = pycocotools("mask").iou(rectangles(objects["box"]), rectangles(ours["box"]), [0] * ours.count)
            overlaps *= objects["label"][:, None] == ours["label"]
            errors += abs(objects["depth"] - ours["depth"][overlaps.argmax(1)])[overlaps.max(1) >= 0.5].tolist()
    return {"depth_error": float(np.mean(errors)) if errors else np.nan, "depth_matched": len(errors) / max(count, 1)}
