"""A functional JAX/Flax training system. The names below are its public API."""

import importlib
from typing import Any

# Imported on first use, so that `--help` and config errors do not wait for JAX.
_HOMES = {
    "base_config": "config.defaults",
    "load_config": "config.loading",
    "choose_presets": "config.loading",
    "UsageError": "errors",
    "Batching": "data.loader",
    "Context": "engine.task",
    "Evaluation": "engine.task",
    "Frozen": "engine.task",
    "Loss": "engine.task",
    "Objective": "engine.task",
    "PerExample": "engine.task",
    "Program": "engine.task",
    "Task": "engine.task",
    "Terms": "engine.task",
    "Hook": "engine.loop",
    "make_objective": "engine.optim.optimizer",
    "compute_dtype": "engine.step.precision",
    "make_task": "engine.build",
    "train": "engine.initialize",
    "saved_checkpoints": "weights.selection",
    "Plan": "engine.step.state",
    "init_state": "engine.step.state",
    "train_step": "engine.step.train_step",
    "Tracker": "recipes.vos.tracker",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxtrain.{_HOMES[name]}"), name)
