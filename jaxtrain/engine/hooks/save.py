"""Saving checkpoints."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from typing import Any

import jax
import numpy as np

from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.errors import Failure, Interrupted
from jaxtrain.storage.checkpoint import Arrays, ranking
from jaxtrain.storage.checkpoint_manager import CheckpointManager
from jaxtrain.trees import named_leaves

log = logging.getLogger(__name__)


def _by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Each hook under its class's name, with a number from the second of a class on."""
    named: dict[str, Hook] = {}
    for hook in hooks:
        twins = sum(type(other).__name__ == type(hook).__name__ for other in named.values())
        named[type(hook).__name__ + (f"-{twins + 1}" if twins else "")] = hook
    return named


def restore_progress(run: Run, hooks: Sequence[Hook], progress: dict[str, Any]) -> None:
    run.ranking, run.rollbacks = ranking(progress), progress["rollbacks"]
    for name, hook in _by_name(hooks).items():
        if name in progress["hooks"]:
            hook.restore(progress["hooks"][name])


class Save(Hook):
    """Saves the state and the other hooks' states in the background: when due, at a new best and at any end.

    After a failed save training goes on, since the next may succeed. Only a failed last one is an error.
    """

    def __init__(self, checkpoints: CheckpointManager, hooks: Sequence[Hook]):
        self._checkpoints, self._hooks = checkpoints, _by_name(hooks)

    def start(self, run: Run) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[str] | None = None
        self._last = False
        self.progress_at_start = self._progress(run)

    def after_step(self, run: Run) -> None:
        settings = run.config.checkpoint
        due = run.due(settings.every) or run.due(settings.keep_every) or run.step in dict(run.ranking)
        due |= 0 < settings.evaluations_from <= run.step and run.due(run.eval_every)
        if (due or run.failure) and not isinstance(run.failure, Diverging):
            if self._writing:
                self._writing.result()
            # Copied, because the next step reuses the state's buffers while this is being written.
            arrays = {name: np.array(leaf) for name, leaf in jax.device_get(named_leaves(run.state)).items()}
            self._writing = self._thread.submit(self._write, run.step, arrays, self._progress(run))
            self._last = run.finished or bool(run.failure)

    def close(self) -> None:
        self._thread.shutdown()
        if self._writing and (problem := self._writing.result()) and self._last:
            raise Failure(f"{problem} Mend that and run the same command again.")

    def _progress(self, run: Run) -> dict[str, Any]:
        return {
            "metric": run.task.metric,
            "higher_is_better": run.task.higher_is_better,
            "ranking": [{"step": step, "value": value} for step, value in run.ranking],
            "ranked_after": run.ranked_after,
            "finished": run.finished and not run.paused,
            "rollbacks": deepcopy(run.rollbacks),
            "failed": bool(run.failure) and not isinstance(run.failure, Interrupted),
            "hooks": {name: deepcopy(hook.state()) for name, hook in self._hooks.items()},
        }

    def _write(self, step: int, arrays: Arrays, progress: dict[str, Any]) -> str:
        """What went wrong, if anything."""
        action = f"save step {step} in {self._checkpoints.folder.path}"
        try:
            self._checkpoints.add(step, arrays, progress)
            action = f"copy step {step} to the mirror"
            self._checkpoints.upload()
        except Exception as error:  # tensorstore and the bucket clients each raise their own kinds.
            log.warning(problem := f"Could not {action}: {str(error)[:300]}. The earlier checkpoints are intact.")
            return problem
        return ""
