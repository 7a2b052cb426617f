"""From the labels of a data set, as text, to what a network learns."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from natsort import natsorted

from jaxtrain.errors import UsageError, some, unknown

KINDS = ("multiclass", "binary", "multilabel", "regression")
SEPARATOR = "|"  # Between the classes in one cell.
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")


class Label(NamedTuple):
    where: str  # For messages.
    cells: Sequence[str]

    @classmethod
    def of(cls, where: object, *cells: str) -> "Label":
        """macOS decomposes the accents that other systems compose."""
        return cls(str(where), [unicodedata.normalize("NFC", cell) for cell in cells] if any(cells) else [])


def number(text: str) -> float:
    """NaN if it is none. A decimal comma counts as a point."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def names_in(label: Label) -> list[str]:
    return [name.strip() for cell in label.cells for name in cell.split(SEPARATOR) if name.strip()]


def _are_ticks(labels: Sequence[Label]) -> bool:
    """Whether there is a column of 0 and 1 for each class."""
    cells = [cell for label in labels for cell in label.cells if cell]
    ticks = sum(number(cell) in (0, 1) for cell in cells)  # Most, so that a slip among them is named as one.
    return _width(labels) > 1 and ticks > 0.9 * len(cells)


def _width(labels: Sequence[Label]) -> int:
    return max(len(label.cells) for label in labels)


def find_classes(kind: str, labels: Sequence[Label], columns: Sequence[str]) -> list[str]:
    """The names of the classes, or of the quantities, which are those of the `columns` if there is a header."""
    if kind == "regression" or (kind == "multilabel" and _are_ticks(labels)):
        return list(columns) or [f"column {2 + index}" for index in range(_width(labels))]
    classes = natsorted(sorted({x for y in labels for x in (names_in(y) if kind == "multilabel" else y.cells[:1])}))
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0"), name)) != name:
            where = next(label.where for label in labels if name in (*label.cells, *names_in(label)))
            raise UsageError(f"{where}: the label {name!r} is elsewhere spelled {other!r}. Use one spelling.")
    return classes


def encode(kind: str, labels: Sequence[Label], columns: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """The class's number, int32 (N,), for `multiclass` and `binary`. Otherwise float32 (N, classes)."""
    numbers = {name: index for index, name in enumerate(classes)}

    def index(label: Label, name: str) -> int:
        if name not in numbers:
            raise UsageError(f"{label.where}: {unknown('label', name, classes)}")
        return numbers[name]

    if kind in ("multiclass", "binary"):
        if odd := next((label for label in labels if len(label.cells) != 1), None):
            advice = "Choose a column with data.label_columns, or set data.kind=multilabel." * bool(odd.cells)
            raise UsageError(f"{odd.where} has {len(odd.cells)} labels ({some(odd.cells)}), not one. {advice}")
        return np.array([index(label, label.cells[0]) for label in labels], np.int32)
    targets = np.zeros((len(labels), len(classes)), np.float32)
    if kind == "multilabel" and not _are_ticks(labels):
        for row, label in zip(targets, labels, strict=True):
            row[[index(label, name) for name in names_in(label)]] = 1
        return targets
    _refuse_ambiguous_numbers(labels)
    # By name where the header has the names, so that the columns may come in another order.
    order = [numbers[name] for name in columns] if sorted(columns) == sorted(classes) else range(len(classes))
    for row, label in zip(targets, labels, strict=True):
        row[list(order)] = _numbers(kind, label, len(classes))
    return targets


def _refuse_ambiguous_numbers(labels: Sequence[Label]) -> None:
    """`1,234` or `1.234` is refused unless its mark is the one that the table uses for decimals."""
    cells = [(label.where, cell) for label in labels for cell in label.cells]
    grouped = [(where, cell) for where, cell in cells if _THOUSANDS.fullmatch(cell)]
    decimal_comma = any("," in cell and not _THOUSANDS.fullmatch(cell) for _, cell in cells)
    for where, cell in grouped:
        if ("." if decimal_comma else ",") in cell:
            raise UsageError(f"{where}: {cell!r} may mark thousands or decimals. Use points for decimals only.")


def _numbers(kind: str, label: Label, count: int) -> list[float]:
    ticks = kind == "multilabel"
    cells = [cell or "0" for cell in (*label.cells, *[""] * (count - len(label.cells)))] if ticks else label.cells
    values = [number(cell) for cell in cells]
    if len(values) != count or not all(value in (0, 1) if ticks else math.isfinite(value) for value in values):
        expected = f"{count} {'of 0 or 1' if ticks else 'number(s)'}"
        raise UsageError(f"{label.where}: expected {expected}, and found {some(map(repr, label.cells)) or 'none'}.")
    return values
