"""The text files of MOT and KITTI, which have one object in each row. Every error names its file and line."""

import csv
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.boxes.records import validated_box
from jaxtrain.data.images import File
from jaxtrain.data.numbering import describe_unmatched, refuse_shift
from jaxtrain.data.text import read_text
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.paths import write_atomically
from jaxtrain.recipes.track.layouts.records import Video

log = logging.getLogger(__name__)
_SEPARATORS = (";", "\t", ",")  # The comma comes last because beside the others it is a decimal mark.
_MAX_EXACT_INTEGER = 2**53


class Row(NamedTuple):
    """One line's cells. Methods count columns from 0, and messages from 1."""

    where: str  # The file and the line, for messages.
    cells: list[str]

    def number(self, column: int) -> float:
        cell = self.cells[column]
        try:
            value = float(cell)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UsageError(f"{self.where}: column {column + 1} must be a finite number, not {cell[:40]!r}.")
        return value

    def numbers(self, start: int, stop: int | None = None) -> list[float]:
        return [self.number(column) for column in range(len(self.cells))[start:stop]]

    def integer(self, column: int) -> int:
        value = self.number(column)
        if not value.is_integer() or abs(value) >= _MAX_EXACT_INTEGER:
            raise UsageError(f"{self.where}: column {column + 1} must be a whole number, not {self.cells[column]}.")
        return int(value)

    def box_from_corners(self, start: int) -> Sequence[float]:
        """Returns x1, y1, x2, y2 from four columns that hold just those."""
        return validated_box(self.where, self.numbers(start, start + 4), 0).corners

    def box_from_size(self, start: int) -> Sequence[float]:
        """Returns x1, y1, x2, y2 from four columns that hold left, top, width and height."""
        left, top, width, height = self.numbers(start, start + 4)
        return validated_box(self.where, (left, top, left + width, top + height), 0).corners


def read_rows(path: Path, column_counts: Sequence[int] | None = None) -> Iterator[Row]:
    """Yields the lines that are not blank. Each must have one of `column_counts`, if those are given."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells = _split_line(line)
        if not cells:
            continue
        where = f"{path}, line {number}"
        if column_counts and len(cells) not in column_counts:
            raise UsageError(f"{where}: found {len(cells)} columns, not {' or '.join(map(str, column_counts))}.")
        yield Row(where, cells)


def _split_line(line: str) -> list[str]:
    """Returns a line's cells, without the quotes and the trailing empty cells that spreadsheets add."""
    separator = next((separator for separator in _SEPARATORS if separator in line.strip()), None)
    if separator:
        truncated = line[: csv.field_size_limit()]
        cells = next(csv.reader([truncated], delimiter=separator))
    else:
        cells = line.split()
    cells = [cell.strip(' \t"') for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def write_rows(path: Path, rows: Iterable[Sequence[Any]], separator: str) -> None:
    lines = (separator.join(map(_format_cell, row)) + "\n" for row in rows)
    write_atomically(path, "".join(lines).encode())


def _format_cell(value: Any) -> str:
    return str(round(float(value), 6) if isinstance(value, float | np.floating) else value)


def group_by_frame(rows: Iterable[Row], id_scope: Callable[[Row], Hashable] | None = None) -> dict[int, list[Row]]:
    """Groups rows that start with a frame's number and an id.

    An id that is not negative may occur once in a frame or, with `id_scope`, once for each of that function's values.
    """
    frames = defaultdict(list)
    seen = set()
    for row in rows:
        frame_number, track_id = row.integer(0), row.integer(1)
        key = (frame_number, track_id, id_scope(row) if id_scope else None)
        if track_id >= 0 and key in seen:
            raise UsageError(f"{row.where}: an earlier line has the id {track_id} in frame {frame_number} too.")
        seen.add(key)
        frames[frame_number].append(row)
    return dict(frames)


def check_rows_have_images(file: Path, rows_by_frame: Mapping[int, list[Row]], images: Mapping[int, File]) -> None:
    """Rows without an image are left out if the images are named by their numbers, which may have gaps."""
    refuse_shift(file, rows_by_frame, images)
    unmatched = [row.where for number, rows in rows_by_frame.items() if number not in images for row in rows]
    if not unmatched:
        return
    problem = describe_unmatched("rows", unmatched)
    if images.keys().isdisjoint(rows_by_frame) or not all(image.stem.isdecimal() for image in images.values()):
        raise UsageError(f"{problem} Name each image by the number that its rows have, such as 000001.jpg.")
    log.warning("%s They are left out.", problem)


def result_file(folder: Path, video: Video) -> Path:
    file = folder / f"{video.name}.txt"
    if not file.is_file():
        raise UsageError(f"--input must be a folder with a file for each video, and there is no {file}.")
    return file


def read_result_rows(
    folder: Path, video: Video, column_counts: Sequence[int], id_scope: Callable[[Row], Hashable] | None = None
) -> list[list[Row]]:
    """Returns the rows of a video's result file for each of its frames. Rows of other frames cause a warning."""
    file = result_file(folder, video)
    rows_by_frame = group_by_frame(read_rows(file, column_counts), id_scope)
    numbers = [frame.number for frame in video.frames]
    frames = [rows_by_frame.get(number, []) for number in numbers]
    unknown_numbers = sorted(rows_by_frame.keys() - set(numbers))
    if unknown_numbers:
        problem = f"{file} has the frames {join_first_few(map(str, unknown_numbers))}, which data.split lacks."
        if not any(frames):
            raise UsageError(f"{problem} Frames keep their numbers in a half too; here they start at {numbers[0]}.")
        log.warning("%s They are not scored.", problem)
    return frames
