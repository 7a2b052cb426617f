"""Saving checkpoints."""

from collections.abc import Sequence

from jaxtrain.engine.checkpoint import CheckpointWriter
from jaxtrain.engine.loop import Hook, Run


def by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Each hook under its class's name, with a number from the second of a class on."""
    named: dict[str, Hook] = {}
    for hook in hooks:
        twins = sum(type(other).__name__ == type(hook).__name__ for other in named.values())
        named[type(hook).__name__ + (f"-{twins + 1}" if twins else "")] = hook
    return named


class Save(Hook):
    """Saves the state and the other hooks' states every `checkpoint.every` steps, at a new best and at any end."""

    def __init__(self, hooks: Sequence[Hook]):
        self._hooks = by_name(hooks)

    def start(self, run: Run) -> None:
        self._writer = CheckpointWriter(run.folder.checkpoints, run.config.checkpoint.keep)

    def after_step(self, run: Run) -> None:
        if run.due(run.config.checkpoint.every) or run.best_step == run.step or run.failure:
            states = {name: hook.state() for name, hook in self._hooks.items()}
            self._writer.save(run.step, run.state, {"best_step": run.best_step, "hooks": states})

    def close(self) -> None:
        self._writer.close()
