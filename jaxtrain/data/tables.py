"""CSV files, as spreadsheets save and open them."""

import csv
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from jaxtrain.data.text import read_text
from jaxtrain.errors import UsageError
from jaxtrain.paths import write_atomically

_DELIMITERS = ",;\t"
_SAMPLED_LINES = 50
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    where: str  # The file and the row's number in a spreadsheet, for messages.
    cells: list[str]  # Stripped, and without empty ones at the end.


def read_table(path: Path, is_key: Callable[[str], bool]) -> list[Row]:
    """The rows that are not empty. The delimiter is the one that most often leaves a key in the first cell."""
    lines = StringIO(read_text(path)).readlines()

    def rows(text: Sequence[str], delimiter: str) -> list[Row]:
        found = []
        for number, cells in enumerate(csv.reader(text, delimiter=delimiter, skipinitialspace=True), 1):
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            found += [Row(f"{path}, row {number}", cells)] if cells else []
        return found

    def merit(delimiter: str) -> tuple[int, int]:
        split = [row.cells[0] for row in rows(lines[:_SAMPLED_LINES], delimiter) if len(row.cells) > 1]
        return sum(map(is_key, split)), len(split)

    try:
        return rows(lines, max(_DELIMITERS, key=merit))
    except csv.Error as error:
        raise UsageError(f"Cannot read {path} as CSV: {error}.") from error


def write_table(path: Path, rows: Iterable[Sequence[str | float]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe, as does text that has one already."""
    text = StringIO()
    csv.writer(text).writerows(
        [f"'{x}" if isinstance(x, str) and x.lstrip(" ").startswith((*_FORMULA_STARTS, "'")) else x for x in row]
        for row in rows
    )
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def write_records(path: Path, records: Sequence[Mapping[str, str | float]]) -> None:
    """Under a header of their keys."""
    write_table(path, [list(records[0]), *(list(record.values()) for record in records)])


def as_written(cell: str) -> str:
    """Undoes the apostrophe of `write_table`."""
    return cell.removeprefix("'")
