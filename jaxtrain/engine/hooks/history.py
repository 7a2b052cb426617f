"""Plotting the training curves as pictures, for `history=true`."""

import math
import re
from collections import defaultdict
from typing import Any

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.reports import plots

_LOSS_OR_GRADIENT_NORM = re.compile(r"(train|eval)/(\w*/?loss|grad_norm)")
_LOSS_TERM = re.compile(r"train/loss_(?!scale$)(.+)")
_GROUPED = re.compile(r"\w+/\[(\w+)\] (.+)")


class DrawHistory(Hook):
    """Plots the losses with the task's metric, the terms of the loss, and each group of metrics `[group] name`."""

    def __init__(self, every: int):
        self._every = every

    def after_step(self, run: Run) -> None:
        if not run.due(self._every):
            return
        with run.aside():
            figures: dict[str, dict[str, plots.Curve]] = defaultdict(dict)
            scores: dict[str, plots.Curve] = {}
            rows = [*run.folder.read_metrics(), {"step": run.step, **run.scalars}]
            for key, curve in _curves(rows).items():
                if _LOSS_OR_GRADIENT_NORM.fullmatch(key):
                    figures["main"][key] = curve
                elif key.endswith(f"/{run.task.metric}"):
                    scores[key] = curve
                elif term := _LOSS_TERM.fullmatch(key):
                    figures["terms"][term[1]] = curve
                elif grouped := _GROUPED.fullmatch(key):
                    group, name = grouped.groups()
                    figures[group][name] = curve
            for title, curves in figures.items():
                run.pictures[f"history/{title}"] = plots.curves(title, curves, scores if title == "main" else {})


def _curves(rows: list[dict[str, Any]]) -> dict[str, tuple[list[int], list[float]]]:
    """Returns the steps and the finite values of each metric."""
    curves: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    for row in rows:
        for key, value in row.items():
            if value is not None and math.isfinite(value):
                steps, values = curves[key]
                steps.append(row["step"])
                values.append(value)
    return curves
