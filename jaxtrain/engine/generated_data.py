"""Keeps a model that trains on a user's own source from being scored on a recipe's generated data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps

from ml_collections import ConfigDict

from jaxtrain.data.loader import Source
from jaxtrain.engine.task import Evaluation, Task
from jaxtrain.errors import NothingToScore
from jaxtrain.trees import Variables

_OpenEvaluator = Callable[[], Callable[[Variables], Evaluation]]


@dataclass
class _GeneratedSource:
    """Opens the generated training data, and notes that it did."""

    open: Callable[[], Source]
    was_opened: bool = False

    def __call__(self) -> Source:
        self.was_opened = True
        return self.open()


@dataclass
class _GeneratedEvaluator:
    """Opens the evaluator of generated data, unless the task has come to train on something else."""

    open: _OpenEvaluator
    generated_source: _GeneratedSource
    final_source: Callable[[], Source]

    def __call__(self) -> Callable[[Variables], Evaluation]:
        if self.final_source is not self.generated_source:
            self.final_source()  # A user's source may wrap the generated one, and then opens it.
            if not self.generated_source.was_opened:
                raise NothingToScore(
                    "The task trains on a source of your own, and its evaluator would score generated data. "
                    "Give it an evaluator too, or set data.root to held-out data."
                )
        return self.open()


def generated_by_default(make_task: Callable[[ConfigDict], Task]) -> Callable[[ConfigDict], Task]:
    """Decorates the `make_task` of a recipe that generates its data while `data.root` is empty."""

    @wraps(make_task)
    def make_marked_task(config: ConfigDict) -> Task:
        task = make_task(config)
        if config.data.root:
            return task
        source = _GeneratedSource(task.source)

        def mark(opener: _OpenEvaluator | None) -> _OpenEvaluator | None:
            return _GeneratedEvaluator(opener, generated_source=source, final_source=source) if opener else None

        return replace(task, source=source, evaluator=mark(task.evaluator), final_test=mark(task.final_test))

    return make_marked_task


def note_final_source(task: Task) -> Task:
    """Tells the marked evaluators which source the task has after its extensions."""

    def update(opener: _OpenEvaluator | None) -> _OpenEvaluator | None:
        return replace(opener, final_source=task.source) if isinstance(opener, _GeneratedEvaluator) else opener

    return replace(task, evaluator=update(task.evaluator), final_test=update(task.final_test))
