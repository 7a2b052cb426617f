"""Evaluating on further splits (`data.more_splits`), whose scores are named `SPLIT/METRIC`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import wraps

from ml_collections import ConfigDict

from jaxtrain.config.loading import with_overrides
from jaxtrain.engine.task import Evaluation, Task
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.trees import Variables

MakeTask = Callable[[ConfigDict], Task]


def metric_may_name_split(key: str) -> Callable[[MakeTask], MakeTask]:
    """Decorates a `make_task` so that its setting `key` can be `SPLIT/METRIC`. The function sees only the metric."""

    def decorate(make_task: MakeTask) -> MakeTask:
        @wraps(make_task)
        def make_task_for_split(config: ConfigDict) -> Task:
            split, _, metric = config[key].rpartition("/")
            if not split:
                return make_task(config)
            task = make_task(with_overrides(config, {key: metric}))
            return replace(task, metric=f"{split}/{task.metric}")

        return make_task_for_split

    return decorate


def require_deciding_split(metric: str, more_splits: Collection[str]) -> None:
    """Refuses a main metric `SPLIT/METRIC` whose split is not evaluated."""
    split = metric.rpartition("/")[0]
    if split and split not in more_splits:
        raise UsageError(f"The best model is chosen by {metric}, but data.more_splits={more_splits} lacks {split}.")


def evaluate_more_splits(task: Task, others: Mapping[str, Task]) -> Callable[[Variables], Evaluation]:
    """Opens the evaluators of `task` and of the same task on each other split, and joins their results.

    `SPLIT/gap` is the metric on that split minus the metric on the first.
    """
    try:
        evaluators = [split_task.evaluator() for split_task in (task, *others.values()) if split_task.evaluator]
    except NothingToScore as reason:  # Training would otherwise go on with no evaluation at all.
        raise UsageError(f"data.more_splits={list(others)} needs labels in each split. {reason}") from reason
    evaluate_first, *evaluate_others = evaluators
    deciding_split, _, metric = task.metric.rpartition("/")

    def evaluate(variables: Variables) -> Evaluation:
        result = evaluate_first(variables)
        for split, evaluate_other in zip(others, evaluate_others, strict=True):
            other = evaluate_other(variables)
            result.scores.update({f"{split}/{name}": value for name, value in other.scores.items()})
            result.scores[f"{split}/gap"] = other.scores[metric] - result.scores[metric]
            result.pictures.update({f"{split}/{name}": picture for name, picture in other.pictures.items()})
            if split == deciding_split:
                result = replace(result, baseline=other.baseline)
        return result

    return evaluate
