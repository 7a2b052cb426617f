"""Adds a loss term and a hook to the video object segmentation recipe.

jaxtrain --config=extend_vos.py:r18_deaott,small --config.data.root=DAVIS --config.loss.anchor=0.01
"""

from dataclasses import replace

import optax

import jaxtrain


class CountObjects(jaxtrain.Hook):
    """Logs how many objects this process has trained on. The count is saved in checkpoints."""

    seen = 0

    def after_step(self, run):
        self.seen += int(run.batch["object_count"].sum())
        if run.due(run.config.log_every):
            run.scalars["data/objects_seen"] = self.seen

    def state(self):
        return self.seen

    def restore(self, state):
        self.seen = state


def extend(task, config):
    objective = task.objectives["segment"]

    def anchored(variables, batch, context):
        """Adds a penalty on the squared distance between the weights and their EMA."""
        loss = objective.loss(variables, batch, context)
        drift = optax.tree.norm(optax.tree.sub(variables["params"], context.ema["params"]), squared=True)
        return loss._replace(value=loss.value + config.loss.anchor * drift, metrics={**loss.metrics, "drift": drift})

    objectives = {"segment": replace(objective, loss=anchored)}
    return replace(task, objectives=objectives, hooks=lambda: [*task.hooks(), CountObjects()])


def get_config(preset=""):
    config = jaxtrain.load_config(f"vos:{preset}")
    with config.unlocked():
        config.extend = [f"{__file__}:extend"]
        config.loss.anchor = 0.001
    return config
