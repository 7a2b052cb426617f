"""Reading the CSV files that spreadsheets save, and writing ones that they can open safely."""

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
    where: str  # The file and the row number that a spreadsheet shows, for error messages.
    cells: list[str]  # Surrounding whitespace and trailing empty cells are removed.


def read_table(path: Path, is_key: Callable[[str], bool]) -> list[Row]:
    """Returns the non-empty rows, split at the delimiter under which most first cells satisfy `is_key`."""
    lines = StringIO(read_text(path)).readlines()

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        sample = _parse_rows(path, lines[:_SAMPLED_LINES], delimiter)
        first_cells = [row.cells[0] for row in sample if len(row.cells) > 1]
        return sum(map(is_key, first_cells)), len(first_cells)

    try:
        return _parse_rows(path, lines, max(_DELIMITERS, key=score_delimiter))
    except csv.Error as error:
        raise UsageError(f"Cannot read {path} as CSV: {error}.") from error


def _parse_rows(path: Path, lines: Sequence[str], delimiter: str) -> list[Row]:
    rows = []
    for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(f"{path}, row {number}", cells))
    return rows


def write_table(path: Path, rows: Iterable[Sequence[str | float]]) -> None:
    """Writes a CSV file atomically, escaping text that a spreadsheet would run as a formula."""
    text = StringIO()
    csv.writer(text).writerows(map(_escape_cell, row) for row in rows)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def write_records(path: Path, records: Sequence[Mapping[str, str | float]]) -> None:
    """Writes one CSV row for each record, under a header of the first record's keys."""
    header = list(records[0])
    rows = [list(record.values()) for record in records]
    write_table(path, [header, *rows])


def read_records(path: Path) -> list[dict[str, str]]:
    """Reads what `write_records` wrote."""
    header, *rows = csv.reader(StringIO(read_text(path)))
    return [dict(zip(header, map(unescape_cell, row), strict=False)) for row in rows]


def _escape_cell(cell: str | float) -> str | float:
    """Prefixes a formula with an apostrophe. Text that starts with one gets another, so that this can be undone."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith((*_FORMULA_STARTS, "'")):
        return f"'{cell}"
    return cell


def unescape_cell(cell: str) -> str:
    """Removes the apostrophe with which `write_table` escapes a formula."""
    return cell.removeprefix("'")
