"""The charts of `report.html`: which of a run's metrics each one shows."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrain.reports import plots

Rows = list[dict[str, Any]]
_MAX_POINTS = 400
_MAX_CURVES = 8
_MAX_RECIPE_CHARTS = 9
_LOSSES = {"Loss": r"(train|eval)/(.*/)?loss", "Terms of the loss": r"train/(.*/)?loss_(?!scale$).*"}
_ENGINE_METRICS = {
    "Gradient norm": r"train/(.*/)?grad_norm",
    "Learning rate": r"train/(.*/)?lr",
    "Loss scale": r"train/(.*/)?loss_scale",
    "Skipped updates": r"train/(.*/)?skipped",
    "Examples a second": r"time/examples_per_s",
}
_NOT_CHARTED = r"train/(.*/)?(smoothed_.*|replays|rollbacks)"


def draw_charts(rows: Rows, summary: dict[str, Any], marks: Sequence[plots.Mark]) -> dict[str, bytes]:
    """Returns SVG charts by title, from the rows of `metrics.jsonl`. A chart of one constant value is left out."""
    charts = {}
    if summary:
        name = f"eval/{summary['metric']}"
        steps, scores = curve(rows, name)
        if len(steps) > 1:
            charts[summary["metric"]] = plots.svg_curves({name: (steps, scores)}, summary["baseline"])

    all_names = list(dict.fromkeys(name for row in rows for name in row))
    for title, pattern in (_LOSSES | _recipe_metrics(all_names) | _ENGINE_METRICS).items():
        names = [name for name in all_names if re.fullmatch(pattern, name)][:_MAX_CURVES]
        curves = {name: points for name in names if (points := curve(rows, name))[0]}
        if len({value for _, values in curves.values() for value in values}) > 1:
            charts.setdefault(title, plots.svg_curves(curves, marks=marks if title in _LOSSES else ()))
    return charts


def _recipe_metrics(names: Sequence[str]) -> dict[str, str]:
    """Returns patterns by title for the other training metrics. Names that differ in a final number share a chart."""
    known = [*_LOSSES.values(), *_ENGINE_METRICS.values(), _NOT_CHARTED]
    own = [x for x in names if x.startswith(("train/", "epoch/")) and not any(re.fullmatch(y, x) for y in known)]
    stems = list(dict.fromkeys(name.rstrip("0123456789") for name in own))
    return {stem: rf"{re.escape(stem)}\d*" for stem in stems[:_MAX_RECIPE_CHARTS]}


def draw_timelines(summary: dict[str, Any]) -> dict[str, bytes]:
    """Returns a chart of the scores in each frame, by video."""
    return {
        video: plots.svg_curves(dict(list(objects.items())[:_MAX_CURVES]), limits=(0, 1))
        for video, objects in summary.get("timelines", {}).items()
    }


def curve(rows: Rows, name: str) -> plots.Curve:
    """Returns a metric's steps and values, which may be none. A long curve is averaged down to `_MAX_POINTS`."""
    points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
    if not points:
        return [], []
    bins = np.array_split(np.array(points, float), min(len(points), _MAX_POINTS))
    steps, values = np.array([points_in_bin.mean(0) for points_in_bin in bins]).T
    return steps.tolist(), values.tolist()
