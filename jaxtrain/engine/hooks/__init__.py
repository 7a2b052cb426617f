"""The hooks of every run. The user's own come before them, and saving after them."""

import logging

from ml_collections import ConfigDict

from jaxtrain.engine import processes
from jaxtrain.engine.hooks.divergence import WatchDivergence
from jaxtrain.engine.hooks.evaluate import DrawBatch, Evaluate
from jaxtrain.engine.hooks.measure import Measure
from jaxtrain.engine.hooks.profile import Profile
from jaxtrain.engine.hooks.report import ProgressBar, WriteReports
from jaxtrain.engine.hooks.signals import StopOnSignal
from jaxtrain.engine.hooks.unreadable import CountUnreadable
from jaxtrain.engine.loop import Hook
from jaxtrain.engine.task import Task
from jaxtrain.errors import NothingToScore

log = logging.getLogger(__name__)


def standard_hooks(task: Task, config: ConfigDict) -> list[Hook]:
    hooks: list[Hook] = [WatchDivergence(), CountUnreadable()]
    try:
        hooks += [Evaluate(task.evaluator())] if task.evaluator and config.eval_every >= 0 else []
    except NothingToScore as reason:
        log.warning("This run will not be evaluated. %s", reason)
    if processes.is_first():
        hooks += [Profile()] if config.profile.steps else []
        hooks += [*([DrawBatch(task.pictures)] if task.pictures else []), Measure(), WriteReports(), ProgressBar()]
    return [*hooks, StopOnSignal()]
