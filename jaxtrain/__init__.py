"""A functional JAX/Flax training system. The names below are its public API."""

import importlib
from typing import Any

# Imported on first use, so that `--help` and config errors do not wait for JAX.
_HOMES = {
    "base_config": "defaults",
    "load_config": "config",
    "choose_presets": "config",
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
    "make_objective": "engine.optimizer",
    "compute_dtype": "engine.precision",
    "make_task": "tasks",
    "train": "training",
    "saved_checkpoints": "weights",
    "Plan": "engine.state",
    "init_state": "engine.state",
    "train_step": "engine.step",
    "Tracker": "recipes.vos.tracker",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxtrain.{_HOMES[name]}"), name)
