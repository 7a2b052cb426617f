"""A functional JAX/Flax training system. The names below are its public API, which docs/api.md describes."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxtrain.calls import evaluate, predict
    from jaxtrain.config.defaults import base_config
    from jaxtrain.config.loading import choose_presets, load_config
    from jaxtrain.data.loader import Batching, Source
    from jaxtrain.engine.build import make_task, resolve_config
    from jaxtrain.engine.loop import Hook, Run
    from jaxtrain.engine.optim.optimizer import make_objective
    from jaxtrain.engine.step.precision import LossScaler, compute_dtype
    from jaxtrain.engine.step.state import Plan, TrainState, init_state
    from jaxtrain.engine.step.train_step import Metrics, train_step
    from jaxtrain.engine.task import (
        Batch,
        Context,
        Evaluation,
        FirstWeightsKey,
        Frozen,
        Loss,
        LossFunction,
        Objective,
        PerExample,
        Pictures,
        Program,
        PromptFlags,
        PublishedWeights,
        Request,
        Sam,
        ScoringKey,
        Task,
        Teacher,
        Terms,
    )
    from jaxtrain.engine.terms import add_loss_term
    from jaxtrain.engine.trainer import train
    from jaxtrain.errors import Diverged, Failure, Interrupted, NothingToScore, UsageError
    from jaxtrain.recipes.vos.aot.memory import Entry, Memory
    from jaxtrain.recipes.vos.data.own_videos import make_video
    from jaxtrain.recipes.vos.data.videos import Video
    from jaxtrain.recipes.vos.family import Family, FramePrompts, Proposal, VideoSetup, VideoTracker
    from jaxtrain.recipes.vos.tracker import Tracker
    from jaxtrain.storage.outputs import Output
    from jaxtrain.trees import Variables
    from jaxtrain.weights.selection import Weights, saved_checkpoints

# Each name is imported on first use, so that `--help` and config errors do not wait for JAX.
_MODULES = {
    "calls": "evaluate predict",
    "config.defaults": "base_config",
    "config.loading": "choose_presets load_config",
    "data.loader": "Batching Source",
    "engine.build": "make_task resolve_config",
    "engine.loop": "Hook Run",
    "engine.optim.optimizer": "make_objective",
    "engine.step.precision": "LossScaler compute_dtype",
    "engine.step.state": "Plan TrainState init_state",
    "engine.step.train_step": "Metrics train_step",
    "engine.task": (
        "Batch Context Evaluation FirstWeightsKey Frozen Loss LossFunction "
        "Objective PerExample Pictures Program PromptFlags PublishedWeights Request Sam ScoringKey Task Teacher Terms"
    ),
    "engine.terms": "add_loss_term",
    "engine.trainer": "train",
    "errors": "Diverged Failure Interrupted NothingToScore UsageError",
    "recipes.vos.aot.memory": "Entry Memory",
    "recipes.vos.data.own_videos": "make_video",
    "recipes.vos.data.videos": "Video",
    "recipes.vos.family": "Family FramePrompts Proposal VideoSetup VideoTracker",
    "recipes.vos.tracker": "Tracker",
    "storage.outputs": "Output",
    "trees": "Variables",
    "weights.selection": "Weights saved_checkpoints",
}
__all__ = [
    "Batch",
    "Batching",
    "Context",
    "Diverged",
    "Entry",
    "Evaluation",
    "Failure",
    "Family",
    "FirstWeightsKey",
    "FramePrompts",
    "Frozen",
    "Hook",
    "Interrupted",
    "Loss",
    "LossFunction",
    "LossScaler",
    "Memory",
    "Metrics",
    "NothingToScore",
    "Objective",
    "Output",
    "PerExample",
    "Pictures",
    "Plan",
    "Program",
    "PromptFlags",
    "Proposal",
    "PublishedWeights",
    "Request",
    "Run",
    "Sam",
    "ScoringKey",
    "Source",
    "Task",
    "Teacher",
    "Terms",
    "Tracker",
    "TrainState",
    "UsageError",
    "Variables",
    "Video",
    "VideoSetup",
    "VideoTracker",
    "Weights",
    "add_loss_term",
    "base_config",
    "choose_presets",
    "compute_dtype",
    "evaluate",
    "init_state",
    "load_config",
    "make_objective",
    "make_task",
    "make_video",
    "predict",
    "resolve_config",
    "saved_checkpoints",
    "train",
    "train_step",
]

if not TYPE_CHECKING:  # A type checker would otherwise accept every attribute.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"jaxtrain.{module}"), name)
        raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
