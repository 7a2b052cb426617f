"""CSV files with a row `image,label,...` for each image, below any number of title and header rows."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxtrain.data.images import PICTURE_SUFFIXES
from jaxtrain.data.labelled.targets import Label, parse_number
from jaxtrain.data.tables import Row, read_table
from jaxtrain.errors import UsageError, require_choice

EXPECTED_LAYOUTS = "Expected SPLIT/CLASS/image.jpg, SPLIT.csv with rows of `file,label`, or a tfds data set's folder."


class LabelTable(NamedTuple):
    names: list[str]  # The images' names, as the table spells them.
    files: list[Path]
    labels: list[Label]
    columns: Sequence[str]  # The names of the label columns, if the table has a header.


def read_label_table(table: Path, label_columns: Sequence[str]) -> LabelTable:
    """Reads a CSV file. Its labels are in the `label_columns` or, if that is empty, in all columns but the first."""
    rows = read_table(table, lambda name: bool(_find_image(table, name)))
    first_data_row = _find_first_data_row(table, rows)
    columns = _find_column_names(rows[:first_data_row])
    if label_columns and not columns:
        raise UsageError(f"data.label_columns={label_columns} needs a header, and {table} has none.")
    for column in label_columns:
        require_choice(f"column of {table}", column, columns)

    names, files, labels = [], [], []
    for where, (name, *cells) in rows[first_data_row:]:
        file = _find_image(table, name)
        if file is None:
            raise UsageError(
                f"{where}: there is no image {name!r} in {table.parent}, or in its {table.stem}/ or images/."
            )
        if label_columns:
            cell_by_column = dict(zip(columns, cells, strict=False))
            cells = [cell_by_column.get(column, "") for column in label_columns]
        names.append(name)
        files.append(file)
        labels.append(Label.of(where, *cells))
    return LabelTable(names, files, labels, label_columns or columns)


def _has_image_suffix(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def _find_image(table: Path, name: str) -> Path | None:
    """Looks for an image beside the table, in a folder named like the table, and in `images`. A suffix is optional."""
    name = name.replace("\\", "/")
    folders = (table.parent, table.with_suffix(""), table.parent / "images")
    suffixes = [""] if _has_image_suffix(name) else [*PICTURE_SUFFIXES, *map(str.upper, PICTURE_SUFFIXES)]
    candidates = (folder / (name + suffix) for folder in folders for suffix in suffixes)
    # `Path.is_file` would raise an error for a cell that is too long to be a file name.
    return next((path for path in candidates if os.path.isfile(path)), None)  # noqa: PTH113


def _find_first_data_row(table: Path, rows: Sequence[Row]) -> int:
    """Returns the index of the first row that is neither a title nor a header.

    A row whose image is missing must count as data, so that it is reported. It is recognised by its first label, which
    is a number or occurs again further down.
    """
    for index, (_, (name, *cells)) in enumerate(rows):
        if _has_image_suffix(name) or _find_image(table, name):
            return index
        if not cells:
            continue
        label = cells[0]
        if math.isfinite(parse_number(label)) or any(later.cells[1:2] == [label] for later in rows[index + 1 :]):
            return index
    raise UsageError(f"{table} has no row that begins with the name of an image. {EXPECTED_LAYOUTS}")


def _find_column_names(leading_rows: Sequence[Row]) -> list[str]:
    """Returns the names of the label columns, from the last row above the data whose cells are all distinct."""
    headers = [row.cells for row in leading_rows if len(set(row.cells)) == len(row.cells)]
    # A row of units, which may follow the real header, leaves the cell above the file names empty.
    headers = [cells for cells in headers if cells[0]] or headers
    return headers[-1][1:] if headers else []
