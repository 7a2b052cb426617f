"""Capturing a profiler trace."""

import logging
from contextlib import ExitStack

import jax

from jaxtrain.engine.loop import Hook, Run

log = logging.getLogger(__name__)


class Profile(Hook):
    """Captures a trace of the `steps` steps that follow step `after`, for TensorBoard's profiler."""

    def __init__(self, after: int, steps: int):
        self._start_step = after
        self._stop_step = after + steps

    def start(self, run: Run) -> None:
        self._trace = ExitStack()
        self.after_step(run)  # The trace may have to start before this command's first step.

    def after_step(self, run: Run) -> None:
        if run.step == self._start_step and not run.finished:
            folder = run.folder.path / "tensorboard"
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing Python would slow the loader's threads down.
            with run.aside():
                self._trace.callback(log.info, "The profile is in %s.", folder / "plugins" / "profile")
                self._trace.enter_context(jax.profiler.trace(folder, profiler_options=options))
        elif run.step == self._stop_step:
            with run.aside():
                self._trace.close()

    def close(self) -> None:
        self._trace.close()
