"""Converting text labels to the arrays that a network is trained on."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from natsort import natsorted

from jaxtrain.errors import UsageError, join_first_few, unknown_name_error

KINDS = ("multiclass", "binary", "multilabel", "regression")
SEPARATOR = "|"  # It separates the classes in one cell of a multilabel table.
_MAY_MARK_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")


class Label(NamedTuple):
    """One image's label, as the text of one or more cells."""

    where: str  # The file and row, or the folder, for error messages.
    cells: Sequence[str]

    @classmethod
    def of(cls, where: object, *cells: str) -> "Label":
        """Returns a label in Unicode's composed form, because macOS decomposes accents and other systems do not."""
        if not any(cells):
            return cls(str(where), [])
        return cls(str(where), [unicodedata.normalize("NFC", cell) for cell in cells])


def parse_number(text: str) -> float:
    """Returns the number in a cell, which may use a decimal comma, or NaN if there is none."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def class_names_in(label: Label) -> list[str]:
    return [name.strip() for cell in label.cells for name in cell.split(SEPARATOR) if name.strip()]


def _column_count(labels: Sequence[Label]) -> int:
    return max(len(label.cells) for label in labels)


def is_multi_hot(labels: Sequence[Label]) -> bool:
    """Returns whether the table has a column of 0 and 1 for each class, instead of class names."""
    cells = [cell for label in labels for cell in label.cells if cell]
    binary_cells = sum(parse_number(cell) in (0, 1) for cell in cells)
    # A few other cells are tolerated here, so that they are later reported as typos and not taken for class names.
    return _column_count(labels) > 1 and binary_cells > 0.9 * len(cells)


def find_classes(kind: str, labels: Sequence[Label], columns: Sequence[str]) -> list[str]:
    """Returns the class names that occur or, for regression and multi-hot tables, the names of the columns."""
    if kind == "regression" or (kind == "multilabel" and is_multi_hot(labels)):
        return list(columns) or [f"column {2 + index}" for index in range(_column_count(labels))]
    names: set[str] = set()
    for label in labels:
        names.update(class_names_in(label) if kind == "multilabel" else label.cells[:1])
    classes = natsorted(sorted(names))
    _require_consistent_spelling(classes, labels)
    return classes


def _require_consistent_spelling(classes: Sequence[str], labels: Sequence[Label]) -> None:
    """Rejects class names that differ only in case, in Unicode form or in trailing dots."""
    spellings: dict[str, str] = {}
    for name in classes:
        canonical = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")
        if canonical in spellings:
            where = next(label.where for label in labels if name in (*label.cells, *class_names_in(label)))
            raise UsageError(
                f"{where}: the label {name!r} is elsewhere spelled {spellings[canonical]!r}. Use one spelling."
            )
        spellings[canonical] = name


def encode(kind: str, labels: Sequence[Label], columns: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Returns class indices, int32 (N,), for `multiclass` and `binary`, and otherwise float32 (N, classes)."""
    index_by_name = {name: index for index, name in enumerate(classes)}
    if kind in ("multiclass", "binary"):
        _require_one_cell_each(labels)
        return np.array([_class_index(label, label.cells[0], index_by_name) for label in labels], np.int32)

    targets = np.zeros((len(labels), len(classes)), np.float32)
    if kind == "multilabel" and not is_multi_hot(labels):
        for row, label in zip(targets, labels, strict=True):
            row[[_class_index(label, name, index_by_name) for name in class_names_in(label)]] = 1
        return targets

    _reject_ambiguous_numbers(labels)
    # If the header names the classes, its columns may come in any order.
    header_names_classes = sorted(columns) == sorted(classes)
    order = [index_by_name[name] for name in columns] if header_names_classes else list(range(len(classes)))
    parse_row = _parse_multi_hot if kind == "multilabel" else _parse_regression_targets
    for row, label in zip(targets, labels, strict=True):
        row[order] = parse_row(label, len(classes))
    return targets


def _class_index(label: Label, name: str, index_by_name: Mapping[str, int]) -> int:
    if name not in index_by_name:
        raise UsageError(f"{label.where}: {unknown_name_error('label', name, index_by_name)}")
    return index_by_name[name]


def _require_one_cell_each(labels: Sequence[Label]) -> None:
    for label in labels:
        if len(label.cells) != 1:
            advice = "Choose a column with data.label_columns, or set data.kind=multilabel." if label.cells else ""
            raise UsageError(
                f"{label.where} has {len(label.cells)} labels ({join_first_few(label.cells)}), not one. {advice}"
            )


def _reject_ambiguous_numbers(labels: Sequence[Label]) -> None:
    """Rejects `1,234` or `1.234`, unless its mark is the one that the table uses for decimals."""
    cells = [(label.where, cell) for label in labels for cell in label.cells]
    uses_decimal_comma = any("," in cell and not _MAY_MARK_THOUSANDS.fullmatch(cell) for _, cell in cells)
    thousands_mark = "." if uses_decimal_comma else ","
    for where, cell in cells:
        if thousands_mark in cell and _MAY_MARK_THOUSANDS.fullmatch(cell):
            raise UsageError(f"{where}: {cell!r} may mark thousands or decimals. Use points for decimals only.")


def _parse_multi_hot(label: Label, count: int) -> list[float]:
    """Returns a row of 0 and 1, in which empty and missing cells count as 0."""
    values = [parse_number(cell or "0") for cell in label.cells]
    values += [0.0] * (count - len(values))
    if len(values) != count or not all(value in (0, 1) for value in values):
        raise _wrong_cells_error(label, f"{count} of 0 or 1")
    return values


def _parse_regression_targets(label: Label, count: int) -> list[float]:
    values = [parse_number(cell) for cell in label.cells]
    if len(values) != count or not all(map(math.isfinite, values)):
        raise _wrong_cells_error(label, f"{count} number(s)")
    return values


def _wrong_cells_error(label: Label, expected: str) -> UsageError:
    return UsageError(
        f"{label.where}: expected {expected}, and found {join_first_few(map(repr, label.cells)) or 'none'}."
    )
