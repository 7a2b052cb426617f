"""Looking at the weights during training."""

import heapq
import logging
import math
from collections.abc import Callable
from numbers import Real

from jaxtrain.data.tables import write_records
from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.parallel.data_parallel import on_one_device
from jaxtrain.engine.seen_data import mark_training_data
from jaxtrain.engine.task import Batch, Case, Evaluation, Pictures
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_WORST_CASES = 10


def describe(evaluation: Evaluation) -> str:
    scores = ", ".join(f"{name} {value:.4f}" for name, value in evaluation.scores.items())
    baseline = "" if evaluation.baseline is None else f" (baseline {evaluation.baseline:.4f})"
    return scores + baseline + (", ON TRAINING DATA" if evaluation.on_training_data else "")


def _reported(run: Run, evaluate: Callable[[Variables], Evaluation], section: str) -> Evaluation:
    with run.aside():
        evaluation = evaluate(on_one_device(run.state.final_variables))
    run.scalars |= {f"{section}/{name}": value for name, value in evaluation.scores.items()}
    run.pictures |= {f"{section}/{name}": picture for name, picture in evaluation.pictures.items()}
    return evaluation


class Evaluate(Hook):
    """Scores the averaged weights, tracks the best score and sums both up."""

    def __init__(self, evaluate: Callable[[Variables], Evaluation]):
        self._evaluate = evaluate

    def start(self, run: Run) -> None:
        run.on_training_data = run.folder.read_summary().get("on_training_data", False)

    def after_step(self, run: Run) -> None:
        if isinstance(run.failure, Diverging) or not run.due(run.eval_every):
            return
        evaluation = mark_training_data(_reported(run, self._evaluate, "eval"), run.config.data)
        log.info("Step %d: %s", run.step, describe(evaluation))
        run.on_training_data = bool(evaluation.on_training_data)
        if run.on_training_data:
            run.scalars["eval/on_training_data"] = 1
        if evaluation.cases and multihost.is_first():
            write_records(run.folder.path / "evaluations" / f"{run.step:06d}.csv", evaluation.cases)
        value, sign = evaluation.scores[run.task.metric], 1 if run.task.higher_is_better else -1
        if math.isfinite(value):
            ranked = sorted([*run.ranking, (run.step, value)], key=lambda entry: -sign * entry[1])
            run.ranking = ranked[: run.config.checkpoint.keep_best]
        run.summary = {
            "metric": run.task.metric,
            "value": value,
            "baseline": evaluation.baseline,
            "on_training_data": run.on_training_data,
            "higher_is_better": run.task.higher_is_better,
            "step": run.step,
            "best": {"value": run.best_value, "step": run.best_step},
            "ranking": [{"value": value, "step": step} for step, value in run.ranking],
        }
        if run.ranked_after:
            run.summary["ranked_after"] = run.ranked_after
        if worst := _worst_cases(evaluation, run.task.metric, sign):
            run.summary["worst"] = worst


def _worst_cases(evaluation: Evaluation, metric: str, sign: int) -> list[Case]:
    def by_the_metric(case: Case) -> float:
        return -sign * float(score) if isinstance(score := case.get(metric), Real) else math.nan

    badness = evaluation.badness or by_the_metric
    worst = heapq.nlargest(_WORST_CASES, (case for case in evaluation.cases if not math.isnan(badness(case))), badness)
    return [{key: float(x) if isinstance(x, Real) else str(x) for key, x in case.items()} for case in worst]


class FinalTest(Hook):
    """Scores the last weights once, when training is over and not merely paused by `stop_at`."""

    def __init__(self, evaluate: Callable[[Variables], Evaluation]):
        self._evaluate = evaluate

    def after_step(self, run: Run) -> None:
        if run.failure or not run.finished or run.paused:
            return
        evaluation = _reported(run, self._evaluate, "test")
        log.info("Test: %s", describe(evaluation))
        if evaluation.cases and multihost.is_first():
            write_records(run.folder.path / "test_results.csv", evaluation.cases)


class DrawBatch(Hook):
    """Pictures what the current weights make of the latest training batch."""

    def __init__(self, draw: Callable[[Variables, Batch], Pictures]):
        self._draw = draw

    def after_step(self, run: Run) -> None:
        if run.due(run.config.picture_every):
            with run.aside():
                pictures = self._draw(on_one_device(run.state.variables), run.batch)
            run.pictures |= {f"train/{name}": picture for name, picture in pictures.items()}
