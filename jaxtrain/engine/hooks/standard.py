"""The hooks of every run. The user's and the task's own come before them, and saving after them."""

import logging

from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.config.validation import refuse_together
from jaxtrain.engine.hooks.debug import Debug
from jaxtrain.engine.hooks.divergence import DivergenceSettings, WatchDivergence
from jaxtrain.engine.hooks.evaluate import DrawBatch, Evaluate, FinalTest
from jaxtrain.engine.hooks.history import DrawHistory
from jaxtrain.engine.hooks.loggers import LOGGERS
from jaxtrain.engine.hooks.measure import Measure, Smooth, SummariseEpoch, WarnOfDataWait
from jaxtrain.engine.hooks.patience import EarlyStopSettings, PlateauSettings, ReduceOnPlateau, StopEarly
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


def standard_hooks(task: Task, config: ConfigDict, starts_trained: bool) -> list[Hook]:
    """Returns the hooks in the order in which they run: each sees the scalars and pictures of those before it."""
    hooks: list[Hook] = [
        ReleaseMemory(),
        WatchDivergence(DivergenceSettings.from_config(config)),
        CountUnreadable(config.log_every, config.batch_size, config.data.max_unreadable),
        *_evaluation_hooks(task, config, starts_trained),
    ]
    if task.summarise_epoch:
        hooks.append(SummariseEpoch(task.summarise_epoch))
    if config.plateau.metric:
        hooks.append(ReduceOnPlateau(task, settings_from(PlateauSettings, config.plateau, peak_lr=config.optimizer.lr)))
    if config.early_stop.patience:
        grace_steps = config.early_stop.grace * config.eval_every
        hooks.append(StopEarly(task, settings_from(EarlyStopSettings, config.early_stop, grace_steps=grace_steps)))
    if config.eval_every >= 0:
        hooks += _final_test_hooks(task)
    if multihost.is_first_process():
        hooks += _reporting_hooks(task, config)
    return [*hooks, StopOnSignal()]


def _evaluation_hooks(task: Task, config: ConfigDict, starts_trained: bool) -> list[Hook]:
    """Opens the held-out data. Without any the run goes on unevaluated, unless a setting depends on its scores."""
    dependent_key = _key_that_needs_evaluations(config)
    if dependent_key and config.eval_every <= 0:
        refuse_together(config, dependent_key, "eval_every", "It needs regular evaluations.")
    if dependent_key and not task.evaluator:
        raise UsageError(f"{dependent_key} needs evaluations, and task={config.task} has no evaluator.")
    if task.evaluator and not task.metric:
        raise UsageError(f"task={config.task} has an evaluator, so its Task must name one of the scores as `metric`.")
    if not task.evaluator or config.eval_every < 0:
        return []
    try:
        return [Evaluate(task.evaluator(), config.checkpoint.keep_best, starts_trained)]
    except NothingToScore as reason:
        if dependent_key:
            raise UsageError(f"{dependent_key} needs evaluations. {reason}") from reason
        log.warning("This run will not be evaluated. %s", reason)
        return []


def _key_that_needs_evaluations(config: ConfigDict) -> str | None:
    if config.early_stop.patience:
        return "early_stop.patience"
    if config.plateau.metric.startswith("eval/"):
        return "plateau.metric"
    return None


def _final_test_hooks(task: Task) -> list[Hook]:
    try:
        return [FinalTest(task.final_test())] if task.final_test else []
    except NothingToScore as reason:
        log.warning("This run will have no final test. %s", reason)
        return []


def _reporting_hooks(task: Task, config: ConfigDict) -> list[Hook]:
    """Returns the hooks that only the first process runs."""
    hooks: list[Hook] = []
    if config.profile.steps:
        hooks.append(Profile(config.profile.after, config.profile.steps))
    if config.debug_every:
        hooks.append(Debug(config.debug_every))
    if task.pictures:
        hooks.append(DrawBatch(task.pictures, config.picture_every))
    hooks += [Measure(config.log_every, config.batch_size), WarnOfDataWait(), Smooth()]
    if config.history:
        hooks.append(DrawHistory(config.picture_every))
    loggers = [LOGGERS[name]() for name in dict.fromkeys(config.log_to)]
    return [*hooks, WriteReports(config.picture_keep), *loggers, ProgressBar()]
