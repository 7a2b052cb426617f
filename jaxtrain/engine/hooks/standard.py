"""The hooks of every run. The user's and the task's own come before them, and saving after them."""

import logging

from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together
from jaxtrain.engine.hooks.debug import Debug
from jaxtrain.engine.hooks.divergence import WatchDivergence
from jaxtrain.engine.hooks.evaluate import DrawBatch, Evaluate, FinalTest
from jaxtrain.engine.hooks.history import DrawHistory
from jaxtrain.engine.hooks.measure import Measure, Smooth, SummariseEpoch
from jaxtrain.engine.hooks.patience import ReduceOnPlateau, StopEarly
from jaxtrain.engine.hooks.profile import Profile
from jaxtrain.engine.hooks.release import ReleaseMemory
from jaxtrain.engine.hooks.report import ProgressBar, WriteReports
from jaxtrain.engine.hooks.signals import StopOnSignal
from jaxtrain.engine.hooks.unreadable import CountUnreadable
from jaxtrain.engine.loop import Hook
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Task
from jaxtrain.errors import NothingToScore, UsageError

log = logging.getLogger(__name__)


def standard_hooks(task: Task, config: ConfigDict) -> list[Hook]:
    hooks: list[Hook] = [ReleaseMemory(), WatchDivergence(), CountUnreadable(), *_evaluation(task, config)]
    hooks += [SummariseEpoch(task.summarise_epoch)] if task.summarise_epoch else []
    hooks += [ReduceOnPlateau(task, config)] if config.plateau.metric else []
    hooks += [StopEarly(task, config)] if config.early_stop.patience else []
    hooks += _final_test(task) if config.eval_every >= 0 else []
    if multihost.is_first():
        hooks += [Profile()] if config.profile.steps else []
        hooks += [Debug()] if config.debug_every else []
        hooks += [DrawBatch(task.pictures)] if task.pictures else []
        hooks += [Measure(), Smooth(), *([DrawHistory()] if config.history else []), WriteReports(), ProgressBar()]
    return [*hooks, StopOnSignal()]


def _final_test(task: Task) -> list[Hook]:
    try:
        return [FinalTest(task.final_test())] if task.final_test else []
    except NothingToScore as reason:
        log.warning("This run will have no final test. %s", reason)
        return []


def _evaluation(task: Task, config: ConfigDict) -> list[Hook]:
    needs = ["early_stop.patience"] * bool(config.early_stop.patience)
    needs += ["plateau.metric"] * config.plateau.metric.startswith("eval/")
    if needs and config.eval_every <= 0:
        refuse_together(config, needs[0], "eval_every", "It needs regular evaluations.")
    if needs and not task.evaluator:
        raise UsageError(f"{needs[0]} needs evaluations, and task={config.task} has no evaluator.")
    if task.evaluator and not task.metric:
        raise UsageError(f"task={config.task} has an evaluator, so its Task must name one of the scores as `metric`.")
    try:
        return [Evaluate(task.evaluator())] if task.evaluator and config.eval_every >= 0 else []
    except NothingToScore as reason:
        if needs:
            raise UsageError(f"{needs[0]} needs evaluations. {reason}") from reason
        log.warning("This run will not be evaluated. %s", reason)
        return []
