"""MOTA, IDF1 and HOTA, computed by trackeval under MOTChallenge's or KITTI's rules.

trackeval reads only files, so each video is written to a temporary folder as the benchmark's only sequence.
"""

import tempfile
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.boxes.records import corners_to_xywh
from jaxtrain.engine.task import Case
from jaxtrain.errors import NothingToScore, import_extra
from jaxtrain.recipes.track.layouts import kitti
from jaxtrain.recipes.track.layouts.records import Dataset, Results, Video
from jaxtrain.recipes.track.layouts.rows import write_rows
from jaxtrain.recipes.track.objects import Objects

TRACKING_METRICS = ("MOTA", "IDF1", "HOTA")
# The name of each reported score among trackeval's fields.
_TRACKEVAL_FIELDS = {
    **{name: name for name in TRACKING_METRICS},
    "false_positives": "CLR_FP",
    "misses": "CLR_FN",
    "id_switches": "IDSW",
}
_MOT_PEDESTRIAN, _MOT_DISTRACTOR = 1, 8
_TRACKER_NAME = "ours"
_SEQUENCE_NAME = "0"


class _SequenceResult(NamedTuple):
    """trackeval's results for one class in one video."""

    video: str
    class_name: str
    fields: list[dict]  # One dict for each family of metrics.


def tracking_scores(dataset: Dataset, results: Results) -> tuple[dict[str, float], list[Case]]:
    """Returns the overall scores, with each class's MOTA if there are several, and a case for each video and class."""
    metrics = _trackeval().metrics
    families = [metrics.CLEAR({"PRINT_CONFIG": False}), metrics.Identity({"PRINT_CONFIG": False}), metrics.HOTA()]
    preprocess = _preprocess_kitti if dataset.layout == "kitti" else _preprocess_mot
    sequences = []
    with tempfile.TemporaryDirectory() as folder:
        for video, predictions in zip(dataset.videos, results, strict=True):
            for class_name, data in preprocess(dataset, video, predictions, Path(folder)):
                if data["num_gt_dets"] or data["num_tracker_dets"]:
                    fields = [family.eval_sequence(data) for family in families]
                    sequences.append(_SequenceResult(video.name, class_name, fields))
    if not sequences:
        raise NothingToScore(f"{dataset.origin} has no objects that its benchmark scores.")

    scores = _combine(families, sequences)
    if len(dataset.labels) > 1:
        for class_name in dict.fromkeys(sequence.class_name for sequence in sequences):
            of_class = [sequence for sequence in sequences if sequence.class_name == class_name]
            scores[f"MOTA_{class_name}"] = _combine(families, of_class)["MOTA"]
    cases = [
        {"video": sequence.video, "class": sequence.class_name, **_combine(families, [sequence])}
        for sequence in sequences
    ]
    return scores, cases


def _trackeval() -> Any:
    return import_extra("trackeval", "track", "Scoring tracks")


def _combine(families: Sequence[Any], sequences: Sequence[_SequenceResult]) -> dict[str, float]:
    """Returns the scores of several sequences together. HOTA is averaged over its IoU thresholds."""
    fields: dict[str, Any] = {}
    for index, family in enumerate(families):
        fields |= family.combine_sequences(dict(enumerate(sequence.fields[index] for sequence in sequences)))
    return {name: float(np.mean(fields[field])) for name, field in _TRACKEVAL_FIELDS.items()}


def _preprocess_kitti(
    dataset: Dataset, video: Video, predictions: list[Objects], folder: Path
) -> Iterator[tuple[str, dict]]:
    """Yields the name of each scored class, with the video's data after KITTI's rules have been applied."""
    label_rows = (frame.raw_labels for frame in video.frames)
    _write_sequence(folder / "label_02" / f"{_SEQUENCE_NAME}.txt", label_rows, first_frame=0, separator=" ")
    predicted_rows = (_kitti_rows(dataset, objects) for objects in predictions)
    _write_sequence(_tracks_file(folder), predicted_rows, first_frame=0, separator=" ")
    write_rows(folder / "evaluate_tracking.seqmap.training", [(_SEQUENCE_NAME, "empty", 0, len(predictions))], " ")

    options = {"SPLIT_TO_EVAL": "training", "CLASSES_TO_EVAL": ["car", "pedestrian"]}
    benchmark = _trackeval().datasets.Kitti2DBox(_common_options(folder) | options)
    raw_data = benchmark.get_raw_seq_data(_TRACKER_NAME, _SEQUENCE_NAME)
    for class_name in benchmark.class_list:
        yield class_name, benchmark.get_preprocessed_seq_data(raw_data, class_name)


def _preprocess_mot(
    dataset: Dataset, video: Video, predictions: list[Objects], folder: Path
) -> Iterator[tuple[str, dict]]:
    """Yields the name of each class, with the video's data after MOTChallenge's rules have been applied."""
    for label, class_name in zip(dataset.labels, dataset.categories.values(), strict=True):
        label_rows = (frame.raw_labels or _mot_rows(frame.objects, label) for frame in video.frames)
        _write_sequence(folder / _SEQUENCE_NAME / "gt" / "gt.txt", label_rows, first_frame=1, separator=",")
        predicted_rows = (_mot_rows(objects, label) for objects in predictions)
        _write_sequence(_tracks_file(folder), predicted_rows, first_frame=1, separator=",")

        options = {
            "BENCHMARK": "MOT20" if video.name.startswith("MOT20") else "MOT17",
            "SKIP_SPLIT_FOL": True,
            "SEQ_INFO": {_SEQUENCE_NAME: len(predictions)},
        }
        benchmark = _trackeval().datasets.MotChallenge2DBox(_common_options(folder) | options)
        raw_data = benchmark.get_raw_seq_data(_TRACKER_NAME, _SEQUENCE_NAME)
        yield class_name, benchmark.get_preprocessed_seq_data(raw_data, "pedestrian")


def _common_options(folder: Path) -> dict[str, Any]:
    return {
        "GT_FOLDER": str(folder),
        "TRACKERS_FOLDER": str(folder),
        "TRACKERS_TO_EVAL": [_TRACKER_NAME],
        "PRINT_CONFIG": False,
    }


def _tracks_file(folder: Path) -> Path:
    return folder / _TRACKER_NAME / "data" / f"{_SEQUENCE_NAME}.txt"


def _kitti_rows(dataset: Dataset, objects: Objects) -> Iterator[tuple]:
    """Yields a frame's result rows. Each class may number its own tracks, so a track's key includes its class."""
    for track_id, class_name, *columns in kitti.result_rows(dataset, objects):
        key = (track_id, class_name) if track_id >= 0 else track_id
        yield key, class_name, *columns


def _mot_rows(objects: Objects, label: int) -> Iterator[tuple]:
    """Yields a frame's objects of one class as MOT's pedestrians, or as its distractors if they are ignored."""
    objects = objects.select(objects["label"] == label)
    mot_classes = np.where(objects.get("ignored", np.zeros(objects.count)), _MOT_DISTRACTOR, _MOT_PEDESTRIAN)
    boxes = corners_to_xywh(objects["box"])
    seen_ids = set()
    for row, track_id in enumerate(objects["id"].tolist()):
        key = (track_id, row) if track_id in seen_ids else track_id  # trackeval refuses an id twice in one frame.
        seen_ids.add(track_id)
        yield key, *boxes[row], 1, mot_classes[row]


def _write_sequence(path: Path, frames: Iterable[Iterable[Sequence[Any]]], first_frame: int, separator: str) -> None:
    """Writes each frame's rows, which start with a track's key: an id, a tuple, or a negative number for no track.

    Frames and tracks are numbered anew, since trackeval allows no gaps between frames and needs memory in proportion to
    the largest id.
    """
    new_ids: dict[Hashable, int] = {}
    rows = []
    for number, frame_rows in enumerate(frames, first_frame):
        for key, *columns in frame_rows:
            has_track = isinstance(key, tuple) or key >= 0
            unique_key = key if has_track else object()
            rows.append((number, new_ids.setdefault(unique_key, len(new_ids)), *columns))
    write_rows(path, rows, separator)
