"""The charts of `report.html`: which of a run's metrics each one shows."""

import re
from typing import Any

import numpy as np

from jaxtrain.reports import plots

Rows = list[dict[str, Any]]
_MAX_POINTS = 400
_MAX_CURVES = 8
_METRICS_BY_TITLE = {
    "Loss": r"(train|eval)/(.*/)?loss",
    "Terms of the loss": r"train/(.*/)?loss_(?!scale$).*",
    "Gradient norm": r"train/(.*/)?grad_norm",
    "Learning rate": r"train/(.*/)?lr",
    "Loss scale": r"train/(.*/)?loss_scale",
    "Skipped updates": r"train/(.*/)?skipped",
    "Examples a second": r"time/examples_per_s",
}


def draw_charts(rows: Rows, summary: dict[str, Any]) -> dict[str, bytes]:
    """Returns SVG charts by title, from the rows of `metrics.jsonl`. A chart of one constant value is left out."""
    charts = {}
    if summary:
        name = f"eval/{summary['metric']}"
        steps, scores = _curve(rows, name)
        if len(steps) > 1:
            charts[summary["metric"]] = plots.svg_curves({name: (steps, scores)}, summary["baseline"])

    all_names = dict.fromkeys(name for row in rows for name in row)
    for title, pattern in _METRICS_BY_TITLE.items():
        names = [name for name in all_names if re.fullmatch(pattern, name)]
        curves = {}
        for name in names[:_MAX_CURVES]:
            steps, values = _curve(rows, name)
            if steps:
                curves[name] = (steps, values)
        distinct_values = {value for _, values in curves.values() for value in values}
        if len(distinct_values) > 1:
            charts[title] = plots.svg_curves(curves)
    return charts


def _curve(rows: Rows, name: str) -> plots.Curve:
    """Returns a metric's steps and values, which may be none. A long curve is averaged down to `_MAX_POINTS`."""
    points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
    if not points:
        return [], []
    bins = np.array_split(np.array(points, float), min(len(points), _MAX_POINTS))
    steps, values = np.array([points_in_bin.mean(0) for points_in_bin in bins]).T
    return steps.tolist(), values.tolist()
