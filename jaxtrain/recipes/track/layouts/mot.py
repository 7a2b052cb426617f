"""MOTChallenge's layout, which DanceTrack and others share.

A row holds the frame, the id, left, top, width and height, and optionally a flag, the class and the visibility.
"""

import logging
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import File, list_folders
from jaxtrain.data.playback import Playback
from jaxtrain.data.text import read_text
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track.layouts.records import (
    HALF_SPLITS,
    Dataset,
    Frame,
    Results,
    Video,
    list_numbered_images,
    select_half,
)
from jaxtrain.recipes.track.layouts.rows import (
    Row,
    check_rows_have_images,
    group_by_frame,
    read_result_rows,
    read_rows,
    write_rows,
)
from jaxtrain.recipes.track.objects import Objects

log = logging.getLogger(__name__)
LAYOUT = "MOT: {0}/SEQUENCE/img1/ and gt/gt.txt"
CATEGORIES = {1: "pedestrian"}
_COLUMN_COUNTS = range(6, 11)
_ID_COLUMN, _BOX_COLUMN, _FLAG_COLUMN, _CLASS_COLUMN, _VISIBILITY_COLUMN = 1, 2, 6, 7, 8
_CLASSES = range(1, 14)
_PEDESTRIAN = 1
_IGNORED_CLASSES = (2, 7, 8, 12)  # A person on a vehicle, a static person, a distractor and a reflection.


def locate(root: Path, split: str) -> Path | None:
    """Returns the folder of the split's sequences, if there is one."""
    folder = root / ("train" if split in HALF_SPLITS else split)
    return folder if any(folder.glob("*/img1")) else None


def read(config: ConfigDict, root: Path, split: str, folder: Path, training: bool) -> Dataset:
    use_public = config.test.public and not training
    sequences = [path for path in list_folders(folder) if (path / "img1").is_dir()]
    if not (use_public or split == "test"):  # The test server expects a result for every copy.
        sequences = _without_detector_copies(sequences)
    videos = []
    for sequence in sequences:
        frames = _read_sequence(sequence, split, config.data.min_visibility)
        if use_public:
            frames = _with_public_detections(frames, sequence / "det" / "det.txt")
        videos.append(Video(sequence.name, frames))
    dataset = Dataset("mot", str(folder), CATEGORIES, videos)
    _warn_about_other_classes(dataset)
    return dataset


def _without_detector_copies(sequences: list[Path]) -> list[Path]:
    """Keeps only the FRCNN copy of a MOT17 video, which comes three times with different public detections."""
    copies = {path.name.removesuffix("FRCNN") + detector for path in sequences for detector in ("DPM", "SDP")}
    return [path for path in sequences if path.name not in copies]


def _read_sequence(sequence: Path, split: str, min_visibility: float) -> list[Frame]:
    images = list_numbered_images(sequence / "img1")
    label_file = sequence / "gt" / "gt.txt"
    rows_by_frame = {}
    if label_file.exists():
        rows_by_frame = group_by_frame(read_rows(label_file, _COLUMN_COUNTS))
        if not rows_by_frame:
            raise UsageError(f"{label_file} is empty. Export the labels again, or move the sequence away.")
        check_rows_have_images(label_file, rows_by_frame, images)
    elif any(sequence.parent.glob("*/gt/gt.txt")):
        raise UsageError(f"{label_file} is missing, though other sequences of {sequence.parent} have theirs.")
    if 0 in images and 0 not in rows_by_frame and any(number in rows_by_frame for number in images):
        raise UsageError(f"{images[0]} is frame 0, but {label_file} seems to count from 1. Number both alike.")
    images = select_half(images, split, train_count=len(images) // 2 + 1)
    return [_make_frame(number, file, rows_by_frame.get(number, []), min_visibility) for number, file in images.items()]


def _make_frame(number: int, file: File, rows: list[Row], min_visibility: float) -> Frame:
    raw_labels, boxes, ids, is_ignored = [], [], [], []
    for row in rows:
        track_id = row.integer(_ID_COLUMN)
        box = row.box_from_size(_BOX_COLUMN)
        is_considered, mot_class, visibility = _optional_columns(row)
        raw_labels.append((track_id, *row.numbers(_BOX_COLUMN, _FLAG_COLUMN), int(is_considered), mot_class))
        if is_considered and visibility >= min_visibility and mot_class in (_PEDESTRIAN, *_IGNORED_CLASSES):
            boxes.append(box)
            ids.append(track_id)
            is_ignored.append(mot_class != _PEDESTRIAN)
    return Frame(number, file, Objects.from_labels(boxes, ids=ids, ignored=is_ignored), raw_labels=raw_labels)


def _optional_columns(row: Row) -> tuple[bool, int, float]:
    """Returns a label's flag, class and visibility. A missing value, or a class or visibility of -1, counts as 1."""
    optional = row.numbers(_FLAG_COLUMN)
    is_considered = not optional or optional[0] != 0
    # MOT15's rows have ten columns, with a position in the world instead of a class and a visibility.
    if len(row.cells) not in (8, 9):
        return is_considered, _PEDESTRIAN, 1
    mot_class = abs(row.integer(_CLASS_COLUMN))
    if mot_class not in _CLASSES:
        raise UsageError(f"{row.where}: MOT has no class {row.cells[_CLASS_COLUMN]}.")
    visibility = abs(row.number(_VISIBILITY_COLUMN)) if len(row.cells) > _VISIBILITY_COLUMN else 1
    return is_considered, mot_class, visibility


def _warn_about_other_classes(dataset: Dataset) -> None:
    raw_labels = (row for frame in dataset.frames for row in frame.raw_labels)
    classes = {mot_class for *_, is_considered, mot_class in raw_labels if is_considered}
    other_classes = sorted(classes - {_PEDESTRIAN})
    if other_classes:
        message = "%s has objects of the classes %s. Only class 1 is learned and scored."
        log.warning(message, dataset.origin, other_classes)


def _with_public_detections(frames: list[Frame], path: Path) -> list[Frame]:
    # The ids of detections mean nothing, so each line is its own scope and they may repeat.
    rows_by_frame = group_by_frame(read_rows(path, _COLUMN_COUNTS), id_scope=lambda row: row.where)
    updated = []
    for frame in frames:
        boxes = [row.box_from_size(_BOX_COLUMN) for row in rows_by_frame.get(frame.number, [])]
        updated.append(frame._replace(public_centres=Objects.from_labels(boxes).box_centres))
    return updated


def read_playback(sequence: Path) -> Playback:
    """Returns the frame rate in `seqinfo.ini`, or the default one."""
    file = sequence / "seqinfo.ini"
    stated = (
        re.search(r"^\s*frameRate\s*=\s*([1-9]\d{0,3}(\.\d{1,3})?)", read_text(file), re.M) if file.is_file() else None
    )
    return Playback(1 / Fraction(stated[1])) if stated else Playback()


def write_tracks(path: Path, frame_numbers: Sequence[int], tracks: Sequence[Objects]) -> None:
    """Writes one video's result file, from the tracks of each frame."""
    rows = [
        (number, track_id, *box[:2], *size, -1, -1, -1, -1)
        for number, objects in zip(frame_numbers, tracks, strict=True)
        for track_id, box, size in zip(objects["id"], objects["box"], objects.box_sizes.clip(0), strict=True)
    ]
    write_rows(path, rows, ",")


def write_results(config: ConfigDict, folder: Path, dataset: Dataset, results: Results) -> None:
    for video, tracks in zip(dataset.videos, results, strict=True):
        write_tracks(folder / f"{video.name}.txt", [frame.number for frame in video.frames], tracks)


def read_results(config: ConfigDict, folder: Path, dataset: Dataset) -> Results:
    [label] = dataset.labels
    return [
        [_result_objects(rows, label) for rows in read_result_rows(folder, video, _COLUMN_COUNTS)]
        for video in dataset.videos
    ]


def _result_objects(rows: list[Row], label: int) -> Objects:
    boxes = [row.box_from_size(_BOX_COLUMN) for row in rows]
    ids = [row.integer(_ID_COLUMN) for row in rows]
    return Objects.from_labels(boxes, label, ids, score=np.ones(len(rows)))
