"""Evaluating the model during training and after it, and drawing its output on training batches."""

import heapq
import logging
import math
from collections.abc import Callable
from itertools import islice
from numbers import Real
from typing import Any

from jaxtrain.data.tables import write_records
from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.parallel.data_parallel import on_one_device
from jaxtrain.engine.seen_data import mark_training_data
from jaxtrain.engine.task import Batch, Case, Evaluation, Pictures, Task
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_WORST_CASES = 10
_WORST_TIMELINES = 6


def describe_evaluation(evaluation: Evaluation) -> str:
    """Formats the scores as one line, with the baseline and a warning if they were measured on training data."""
    text = ", ".join(f"{name} {value:.4f}" for name, value in evaluation.scores.items())
    if evaluation.baseline is not None:
        text += f" (baseline {evaluation.baseline:.4f})"
    if evaluation.on_training_data:
        text += ", ON TRAINING DATA"
    return text


def _evaluate_and_log(run: Run, evaluate: Callable[[Variables], Evaluation], section: str) -> Evaluation:
    """Evaluates the final variables, and adds the scores and pictures to this step's logs as `SECTION/NAME`."""
    with run.aside():
        evaluation = evaluate(on_one_device(run.state.final_variables))
    run.scalars |= {f"{section}/{name}": value for name, value in evaluation.scores.items()}
    run.pictures |= {f"{section}/{name}": picture for name, picture in evaluation.pictures.items()}
    return evaluation


class Evaluate(Hook):
    """Evaluates the model (its EMA, if it has one), ranks the `keep_best` best steps, and fills in `summary.json`.

    A run that `starts_trained` scores its initial weights as step 0. That is not ranked, since it has no checkpoint.
    """

    def __init__(self, evaluate: Callable[[Variables], Evaluation], keep_best: int, starts_trained: bool):
        self._evaluate = evaluate
        self._keep_best = keep_best
        self._starts_trained = starts_trained

    def start(self, run: Run) -> None:
        run.on_training_data = run.folder.read_summary().get("on_training_data", False)
        if self._starts_trained and run.step == 0:
            log.info("Scoring the initial weights, to show what training gains.")
            self._score(run)

    def _score(self, run: Run) -> Evaluation:
        evaluation = _evaluate_and_log(run, self._evaluate, "eval")
        evaluation = mark_training_data(evaluation, run.config.data)
        log.info("Step %d: %s", run.step, describe_evaluation(evaluation))
        run.on_training_data = bool(evaluation.on_training_data)
        if run.on_training_data:
            run.scalars["eval/on_training_data"] = 1
        if evaluation.cases and multihost.is_first_process():
            write_records(run.folder.cases_file(run.step), evaluation.cases)
        return evaluation

    def after_step(self, run: Run) -> None:
        if isinstance(run.failure, Diverging) or not run.due(run.eval_every):
            return
        evaluation = self._score(run)
        score = evaluation.scores[run.task.metric]
        if math.isfinite(score):
            entries = [*run.ranking, (run.step, score)]
            entries.sort(key=lambda entry: _badness_of_score(run.task, entry[1]))
            run.ranking = entries[: self._keep_best]
        run.summary = _summarise(run, evaluation)


def _badness_of_score(task: Task, score: float) -> float:
    return -score if task.higher_is_better else score


def _summarise(run: Run, evaluation: Evaluation) -> dict[str, Any]:
    """Returns the content of `summary.json`."""
    summary: dict[str, Any] = {
        "metric": run.task.metric,
        "value": evaluation.scores[run.task.metric],
        "baseline": evaluation.baseline,
        "on_training_data": run.on_training_data,
        "higher_is_better": run.task.higher_is_better,
        "step": run.step,
        "best": {"value": run.best_value, "step": run.best_step},
        "ranking": [{"value": value, "step": step} for step, value in run.ranking],
    }
    if evaluation.baseline_method:
        summary["baseline_method"] = evaluation.baseline_method
    if evaluation.timelines:
        summary["timelines"] = dict(islice(evaluation.timelines.items(), _WORST_TIMELINES))
    if run.ranked_after:
        summary["ranked_after"] = run.ranked_after
    if worst := _worst_cases(evaluation, run.task):
        summary["worst"] = worst
    return summary


def _worst_cases(evaluation: Evaluation, task: Task) -> list[Case]:
    """Returns the worst cases as JSON values, worst first. Those without a score are left out."""

    def badness_by_metric(case: Case) -> float:
        score = case.get(task.metric)
        return _badness_of_score(task, float(score)) if isinstance(score, Real) else math.nan

    badness = evaluation.badness or badness_by_metric
    scored_cases = [case for case in evaluation.cases if not math.isnan(badness(case))]
    return [
        {column: float(value) if isinstance(value, Real) else str(value) for column, value in case.items()}
        for case in heapq.nlargest(_WORST_CASES, scored_cases, key=badness)
    ]


class FinalTest(Hook):
    """Scores the final weights on the test set, when training is over and not merely paused by `stop_at`."""

    def __init__(self, evaluate: Callable[[Variables], Evaluation]):
        self._evaluate = evaluate

    def after_step(self, run: Run) -> None:
        if run.failure or not run.finished or run.paused:
            return
        evaluation = _evaluate_and_log(run, self._evaluate, "test")
        log.info("Test: %s", describe_evaluation(evaluation))
        if evaluation.cases and multihost.is_first_process():
            write_records(run.folder.path / "test_results.csv", evaluation.cases)


class DrawBatch(Hook):
    """Draws the output of the current weights, not of their EMA, on the latest training batch."""

    def __init__(self, draw: Callable[[Variables, Batch], Pictures], every: int):
        self._draw = draw
        self._every = every

    def after_step(self, run: Run) -> None:
        if run.due(self._every):
            with run.aside():
                pictures = self._draw(on_one_device(run.state.variables), run.batch)
            run.pictures |= {f"train/{name}": picture for name, picture in pictures.items()}
