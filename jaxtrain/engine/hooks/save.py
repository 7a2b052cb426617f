"""Saving checkpoints in the background, and restoring the host's progress from one."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.errors import Failure, Interrupted, LeaseLost
from jaxtrain.storage.checkpoint import Arrays, read_ranking
from jaxtrain.storage.checkpoint_manager import CheckpointManager
from jaxtrain.storage.workspace import Workspace
from jaxtrain.trees import named_leaves

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveSettings:
    """The keys of the config's `checkpoint` section that say when to save."""

    every: int
    keep_every: int
    evaluations_from: int


def _hooks_by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Names each hook as checkpoints do: after its class, and further hooks of that class `NAME-2`, `NAME-3`, ..."""
    counts: Counter[str] = Counter()
    named = {}
    for hook in hooks:
        name = type(hook).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}-{counts[name]}"] = hook
    return named


def restore_progress(run: Run, hooks: Sequence[Hook], progress: dict[str, Any]) -> None:
    """Restores the ranking, the rollbacks and the hooks' states from a checkpoint's JSON part."""
    run.ranking = read_ranking(progress)
    run.rollbacks = progress["rollbacks"]
    for name, hook in _hooks_by_name(hooks).items():
        if name in progress["hooks"]:
            hook.restore(progress["hooks"][name])


class RequireOwnership(Hook):
    """Ends the run if another trainer has taken over its folder or its mirror. It comes before all hooks that write."""

    def __init__(self, workspace: Workspace):
        self._workspace = workspace

    def after_step(self, run: Run) -> None:
        self._workspace.require_ownership()


class Save(Hook):
    """Saves the state and the other hooks' states in a thread: when due, at a new best score, and when the run ends.

    Training goes on after a failed save, since the next may succeed. Only a failure of the last one is an error.
    """

    def __init__(self, checkpoints: CheckpointManager, hooks: Sequence[Hook], settings: SaveSettings):
        self._checkpoints = checkpoints
        self._hooks = _hooks_by_name(hooks)
        self._settings = settings

    def start(self, run: Run) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._latest_save: Future[str] | None = None
        self._latest_save_is_final = False
        self.progress_at_start = self._progress(run)

    def after_step(self, run: Run) -> None:
        if isinstance(run.failure, Diverging) or not (run.failure or self._is_due(run)):
            return
        if self._latest_save:
            self._latest_save.result()
        # The arrays are copied, because the next step reuses the state's buffers while they are being written.
        arrays = {name: np.array(leaf) for name, leaf in jax.device_get(named_leaves(run.state)).items()}
        self._latest_save = self._executor.submit(self._write, run.step, arrays, self._progress(run))
        self._latest_save_is_final = run.finished or bool(run.failure)

    def close(self) -> None:
        self._executor.shutdown()
        problem = self._latest_save.result() if self._latest_save else ""
        if problem and self._latest_save_is_final:
            raise Failure(f"{problem} Mend that and run the same command again.")

    def _is_due(self, run: Run) -> bool:
        settings = self._settings
        is_among_best = any(step == run.step for step, _ in run.ranking)
        follows_evaluation = 0 < settings.evaluations_from <= run.step and run.due(run.eval_every)
        return run.due(settings.every) or run.due(settings.keep_every) or is_among_best or follows_evaluation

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
        """Saves a checkpoint and copies it to the mirror. Returns a description of what went wrong, or ""."""
        action = f"save step {step} in {self._checkpoints.folder.path}"
        try:
            self._checkpoints.add(step, arrays, progress)
            action = f"copy step {step} to the mirror"
            self._checkpoints.upload()
        except LeaseLost:
            raise
        except Exception as error:  # tensorstore and the bucket clients each raise their own types.
            problem = f"Could not {action}: {str(error)[:300]}. The earlier checkpoints are intact."
            log.warning(problem)
            return problem
        return ""
