"""Which of a run's metrics its page draws."""

import re
from typing import Any

import numpy as np

from jaxtrain.reports import plots

Rows = list[dict[str, Any]]
_MOST_POINTS, _MOST_CURVES = 400, 8
_PATTERNS = {
    "Loss": r"(train|eval)/(.*/)?loss",
    "Terms of the loss": r"train/(.*/)?loss_(?!scale$).*",
    "Gradient norm": r"train/(.*/)?grad_norm",
    "Learning rate": r"train/(.*/)?lr",
    "Loss scale": r"train/(.*/)?loss_scale",
    "Skipped updates": r"train/(.*/)?skipped",
    "Examples a second": r"time/examples_per_s",
}


def charts(rows: Rows, summary: dict[str, Any]) -> dict[str, bytes]:
    """SVG files by their titles. A lone value that never changes gets none, since the page's head gives it."""
    names, drawn = dict.fromkeys(name for row in rows for name in row), {}
    if summary and (score := _curve(rows, name := f"eval/{summary['metric']}")) and len(score[0]) > 1:
        drawn[summary["metric"]] = plots.small_curves({name: score}, summary["baseline"])
    for title, pattern in _PATTERNS.items():
        matching = [name for name in names if re.fullmatch(pattern, name)][:_MOST_CURVES]
        curves = {name: curve for name in matching if (curve := _curve(rows, name))}
        if len({value for _, values in curves.values() for value in values}) > 1:
            drawn[title] = plots.small_curves(curves)
    return drawn


def _curve(rows: Rows, name: str) -> plots.Curve | None:
    """Its steps and values. A long one is averaged in stretches."""
    if not (points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]):
        return None
    stretches = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    steps, values = np.array([stretch.mean(0) for stretch in stretches]).T
    return steps.tolist(), values.tolist()
