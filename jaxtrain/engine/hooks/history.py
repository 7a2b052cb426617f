"""Picturing the curves so far."""

import math
import re
from collections import defaultdict

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.reports import plots

_IN_THE_MAIN_FIGURE = re.compile(r"(train|eval)/(\w*/?loss|grad_norm|.*accuracy|ssim)")
_IN_A_GROUP = re.compile(r"\w+/\[(\w+)\] (.+)")
_TERM = re.compile(r"train/loss_(?!scale$)")
_SHARES = ("accuracy", "ssim")


class DrawHistory(Hook):
    """Figures of the loss, the gradient's norm and the accuracies; of the loss's terms; and of each `[group] name`."""

    def after_step(self, run: Run) -> None:
        if not run.due(run.config.picture_every):
            return
        with run.aside():
            figures: dict[str, dict] = defaultdict(lambda: defaultdict(lambda: ([], [])))
            for row in [*run.folder.read_metrics(), {"step": run.step, **run.scalars}]:
                for key, value in row.items():
                    grouped = _IN_A_GROUP.fullmatch(_TERM.sub("train/[terms] ", key))
                    if (grouped or _IN_THE_MAIN_FIGURE.fullmatch(key)) and value is not None and math.isfinite(value):
                        steps, values = figures[grouped[1]][grouped[2]] if grouped else figures["main"][key]
                        steps.append(row["step"])
                        values.append(value)
            for title, curves in figures.items():
                shares = {name: curves.pop(name) for name in sorted(curves) if name.endswith(_SHARES)}
                run.pictures[f"history/{title}"] = plots.curves(title, curves, shares)
