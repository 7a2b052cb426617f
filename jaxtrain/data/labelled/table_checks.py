"""Refusing tables of labels that would be read, but not as their author meant them."""

import re
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.labelled.csv_labels import LabelTable
from jaxtrain.data.labelled.targets import SEPARATOR, Label, class_names_in, is_multi_hot
from jaxtrain.errors import UsageError, join_first_few

_SEPARATORS = {SEPARATOR: "a bar", ",": "a comma", ";": "a semicolon", "+": "a plus", "/": "a slash", " ": "a space"}


def check_table(path: Path, table: LabelTable, data: ConfigDict) -> None:
    if data.kind == "multilabel":
        _require_one_row_each(table)
    if has_named_columns(table, data):
        return
    if not data.label_columns and len({re.sub(r"[\W\d_]", "", column) for column in table.columns}) > 1:
        raise UsageError(
            f"{path} has the columns {join_first_few(table.columns)}. Choose those with labels in data.label_columns."
        )
    if not data.classes:
        _refuse_other_separators(table.labels, data.kind)


def has_named_columns(table: LabelTable, data: ConfigDict) -> bool:
    """Returns whether each column is one of the network's outputs. Otherwise the cells hold the names of classes."""
    return data.kind == "regression" or (data.kind == "multilabel" and is_multi_hot(table.labels))


def _require_one_row_each(table: LabelTable) -> None:
    first_labels: dict[Path, Label] = {}
    for file, label in zip(table.files, table.labels, strict=True):
        if (first := first_labels.setdefault(file, label)).cells != label.cells:
            raise UsageError(
                f"{label.where}: {first.where} gives {file.name} other labels. Put all of an image's labels into one "
                f"row, joined by {SEPARATOR}."
            )


def _refuse_other_separators(labels: Sequence[Label], kind: str) -> None:
    """Refuses a name that consists of other classes' names.

    If multilabel data gives no image two labels, any name with a separator in it is refused.
    """
    lacks_lists = kind == "multilabel" and all(len(class_names_in(label)) < 2 for label in labels)
    cells = class_names_in if kind == "multilabel" else lambda label: label.cells
    places = {name: label.where for label in reversed(labels) for name in cells(label)}
    for name, where in reversed(places.items()):
        for separator, description in _SEPARATORS.items():
            parts = {part.strip() for part in name.split(separator)}
            if len(parts) > 1 and (lacks_lists or parts <= places.keys()):
                raise UsageError(
                    f"{where}: {name!r} seems to be several classes, with {description} as the separator. Join them "
                    f"with {SEPARATOR}, and set data.kind=multilabel. If it is one class, list all in data.classes."
                )
