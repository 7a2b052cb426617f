"""A logger of your own. For W&B and MLflow there is the setting `log_to`.

jaxtrain --config=new_task.py --config.extend=own_logger.py:extend
"""

from collections.abc import Mapping
from dataclasses import replace

from ml_collections import ConfigDict

import jaxtrain


class PrintScores(jaxtrain.Hook):
    def after_report(self, run: jaxtrain.Run, values: Mapping[str, float]) -> None:
        if scores := {name: value for name, value in values.items() if name.startswith("eval/")}:
            print(f"Step {values['step']}, at {values.get('time/examples_per_s', 0):.0f} examples a second: {scores}")


def extend(task: jaxtrain.Task, config: ConfigDict) -> jaxtrain.Task:
    return replace(task, hooks=lambda: [*task.hooks(), PrintScores()])
