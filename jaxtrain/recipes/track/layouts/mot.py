"""MOTChallenge's layout, which DanceTrack and others have too."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import list_folders
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track.layouts.records import (
    HALVES,
    Dataset,
    Frame,
    Results,
    Row,
    Video,
    by_frame,
    half,
    numbered_images,
    read_rows,
    result_file,
    write_rows,
)
from jaxtrain.recipes.track.objects import Objects

log = logging.getLogger(__name__)
LAYOUT = "MOT: {0}/SEQUENCE/img1/ and gt/gt.txt"
CATEGORIES = {1: "pedestrian"}
_COLUMNS = range(6, 11)
_LIKE_PEDESTRIANS = (2, 7, 8, 12)  # On a vehicle, static, a distractor, a reflection.
_CLASSES = range(1, 14)


def locate(root: Path, split: str) -> Path | None:
    folder = root / ("train" if split in HALVES else split)
    return folder if any(folder.glob("*/img1")) else None


def read(config: ConfigDict, root: Path, split: str, folder: Path, training: bool) -> Dataset:
    """MOT17 has each video three times, for three public detectors. Only those and the test server need all."""
    sequences, public = [x for x in list_folders(folder) if (x / "img1").is_dir()], config.test.public and not training
    if not (public or split == "test"):
        copies = {x.name.removesuffix("FRCNN") + other for x in sequences for other in ("DPM", "SDP")}
        sequences = [x for x in sequences if x.name not in copies]
    videos = []
    for sequence in sequences:
        images, labels = list(numbered_images(sequence / "img1").items()), sequence / "gt" / "gt.txt"
        images = half(images, split, len(images) // 2 + 1)
        if not labels.exists() and any(folder.glob("*/gt/gt.txt")):
            raise UsageError(f"{labels} is missing, though other sequences of {folder} have theirs.")
        rows = by_frame(read_rows(labels, _COLUMNS) if labels.exists() else iter(()), [x for x, _ in images])
        if 0 in rows and not rows[0] and any(rows.values()):
            raise UsageError(f"{images[0][1]} is frame 0, but {labels} seems to count from 1. Number both alike.")
        frames = [_frame(number, file, rows[number], config.data.min_visibility) for number, file in images]
        videos.append(Video(sequence.name, _with_public(frames, sequence / "det" / "det.txt") if public else frames))
    if others := {row[-1] for video in videos for frame in video.frames for row in frame.rows if row[-2]} - {1}:
        log.warning("%s has objects of the classes %s. Only class 1 is learned and scored.", folder, sorted(others))
    return Dataset("mot", str(folder), CATEGORIES, videos)


def _frame(number: int, file: Path, rows: list[Row], least_visibility: float) -> Frame:
    whole, kept = [], []
    for row in rows:
        # MOT15's rows have a place in the world instead of a class and a visibility.
        box, flag = row.box(2, sides=True), (row.numbers(6) or [1])[0]
        kind, visibility = (row.whole(7), [*row.numbers(8), 1][0]) if len(row.cells) in (8, 9) else (1, 1)
        if (kind := abs(kind)) not in _CLASSES:
            raise UsageError(f"{row.where}: MOT has no class {row.cells[7]}.")
        whole.append((row.whole(1), *row.numbers(2, 6), int(flag != 0), kind))
        if flag and abs(visibility) >= least_visibility and kind in (1, *_LIKE_PEDESTRIANS):
            kept.append((*box, row.whole(1), kind != 1))
    table = np.reshape(kept, (-1, 6))
    return Frame(number, file, Objects.labelled(table[:, :4], 0, table[:, 4], table[:, 5]), rows=whole)


def _with_public(frames: list[Frame], path: Path) -> list[Frame]:
    rows = by_frame(read_rows(path, _COLUMNS), [frame.number for frame in frames], kind=lambda row: row.where)
    return [x._replace(public=Objects.labelled([row.box(2, True) for row in rows[x.number]]).middles) for x in frames]


def write_tracks(path: Path, numbers: Sequence[int], tracked: Sequence[Objects]) -> None:
    rows = [
        (number, id, *box[:2], *sides, -1, -1, -1, -1)
        for number, objects in zip(numbers, tracked, strict=True)
        for id, box, sides in zip(objects["id"], objects["box"], objects.sides.clip(0), strict=True)
    ]
    write_rows(path, rows, ",")


def write_results(config: ConfigDict, folder: Path, dataset: Dataset, results: Results) -> None:
    for video, tracked in zip(dataset.videos, results, strict=True):
        write_tracks(folder / f"{video.name}.txt", [frame.number for frame in video.frames], tracked)


def read_results(config: ConfigDict, folder: Path, dataset: Dataset) -> Results:
    [label], results = dataset.labels, []
    for video in dataset.videos:
        rows, numbers = read_rows(result_file(folder, video), _COLUMNS), [frame.number for frame in video.frames]
        frames = by_frame(rows, numbers, results=True).values()
        tables = (([row.box(2, sides=True) for row in rows], [row.whole(1) for row in rows]) for rows in frames)
        results.append([Objects.labelled(boxes, label, ids, score=np.ones(len(ids))) for boxes, ids in tables])
    return results
