"""What every layout is read into, and the rows of text that several of them have."""

import csv
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.boxes.listing import image_ids
from jaxtrain.data.boxes.records import checked_box
from jaxtrain.data.images import list_frames, read_frame
from jaxtrain.data.text import read_text
from jaxtrain.errors import UsageError, some
from jaxtrain.paths import write_atomically
from jaxtrain.recipes.track.objects import Objects

log = logging.getLogger(__name__)
HALVES = ("train_half", "val_half")


class Frame(NamedTuple):
    number: int  # In its video.
    file: Path | Callable[[], np.ndarray]
    objects: Objects  # What is trained on.
    id: int | str = 0  # Of its image, in COCO's files.
    calib: np.ndarray | None = None  # The camera's matrix, (3, 4).
    radar: np.ndarray | None = None  # (N, 5) as x, y, z, vx, vz.
    public: np.ndarray | None = None  # The centres (N, 2) of the benchmark's detections, if they are to be used.
    rows: Sequence[Sequence[Any]] = ()  # All its labels, from the id on, for a scorer that has rules of its own.
    details: Mapping[str, Any] = {}  # What nuScenes' results need.

    def read(self) -> np.ndarray:
        """RGB uint8 (H, W, 3)."""
        return read_frame(self.file) if isinstance(self.file, Path) else self.file()

    def __str__(self) -> str:
        return str(self.file if isinstance(self.file, Path) else self.id)


class Video(NamedTuple):
    name: str
    frames: list[Frame]  # In order. A still image is a video of one.


class Dataset(NamedTuple):
    layout: str
    origin: str  # For messages.
    categories: dict[int, str]  # Names by id. Labels are places in it, until `listing` makes them the model's.
    videos: list[Video]
    labels: Sequence[int] = ()  # From then on, the categories' places among the model's classes.

    @property
    def frames(self) -> list[Frame]:
        return [frame for video in self.videos for frame in video.frames]

    @property
    def has_videos(self) -> bool:
        return self.layout in ("mot", "kitti") or any(len(video.frames) > 1 for video in self.videos)


Results = list[list[Objects]]  # For each frame of each video.


class Row(NamedTuple):
    where: str
    cells: list[str]

    def numbers(self, first: int = 0, last: int | None = None) -> list[float]:
        return [self._number(column, cell) for column, cell in enumerate(self.cells[first:last], first + 1)]

    def whole(self, index: int) -> int:
        if (value := self._number(index + 1, self.cells[index])) % 1 or abs(value) >= 2**53:
            raise UsageError(f"{self.where}: column {index + 1} must be a whole number, not {self.cells[index]}.")
        return int(value)

    def box(self, first: int, sides: bool = False) -> Sequence[float]:
        """From four columns: the corners, or one corner and the sides."""
        x, y, *other = self.numbers(first, first + 4)
        return checked_box(self.where, (x, y, other[0] + sides * x, other[1] + sides * y), 0).corners

    def _number(self, column: int, cell: str) -> float:
        try:
            if math.isfinite(value := float(cell)):
                return value
        except ValueError:
            pass
        raise UsageError(f"{self.where}: column {column} must be a finite number, not {cell[:40]!r}.")


def read_rows(path: Path, columns: Sequence[int] | None = None) -> Iterator[Row]:
    """The lines that are not blank, each with one of those numbers of columns."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        separator = next((x for x in ";\t," if x in line.strip()), None)
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator)) if separator else line.split()
        cells = [cell.strip(' \t"') for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and columns and len(cells) not in columns:
            raise UsageError(
                f"{path}, line {number}: found {len(cells)} columns, not {' or '.join(map(str, columns))}."
            )
        if cells:
            yield Row(f"{path}, line {number}", cells)


def write_rows(path: Path, rows: Sequence[Sequence[Any]], separator: str) -> None:
    cells = ([round(float(x), 6) if isinstance(x, float | np.floating) else x for x in row] for row in rows)
    write_atomically(path, "".join(separator.join(map(str, row)) + "\n" for row in cells).encode())


def by_frame(
    rows: Iterator[Row], numbers: Sequence[int], kind: Callable[[Row], Any] = lambda row: 0, results: bool = False
) -> dict[int, list[Row]]:
    """Rows that start with a frame's number and an id, for each of the frames. An id is there once, or is negative."""
    frames: dict[int, list[Row]] = {number: [] for number in numbers}
    taken, row = set(), None
    for row in rows:
        key = row.whole(0), row.whole(1), kind(row)
        if key in taken and key[1] >= 0:
            raise UsageError(f"{row.where}: an earlier line has the id {key[1]} in frame {key[0]} too.")
        taken.add(key)
        frames.get(key[0], []).append(row)
    if results and row and (outside := sorted({key[0] for key in taken} - frames.keys())):
        problem = f"{row.where.rpartition(',')[0]} has the frames {some(map(str, outside))}, which data.split lacks."
        if not any(frames.values()):
            raise UsageError(f"{problem} Frames keep their numbers in a half too; here they start at {numbers[0]}.")
        log.warning("%s They are not scored.", problem)
    return frames


def result_file(folder: Path, video: Video) -> Path:
    if not (file := folder / f"{video.name}.txt").is_file():
        raise UsageError(f"--input must be a folder with a file for each video, and there is no {file}.")
    return file


def numbered_images(folder: Path) -> dict[int, Path]:
    """By the numbers that are their names, or else from 1."""
    if not (files := list_frames(folder)):
        raise UsageError(f"{folder} holds no frames.")
    return dict(zip(image_ids([file.stem for file in files]), files, strict=True))


def half(items: list, split: str, first: int) -> list:
    """What a split has of them, if the training half is the first so many."""
    return {HALVES[0]: items[:first], HALVES[1]: items[first:]}.get(split, items)
