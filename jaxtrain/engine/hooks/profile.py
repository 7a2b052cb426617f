"""Capturing a profiler trace."""

import logging
from contextlib import ExitStack

import jax

from jaxtrain.engine.loop import Hook, Run

log = logging.getLogger(__name__)


class Profile(Hook):
    """Traces the `profile.steps` steps that follow step `profile.after`."""

    def start(self, run: Run) -> None:
        self._trace = ExitStack()
        self.after_step(run)

    def after_step(self, run: Run) -> None:
        settings, folder = run.config.profile, run.folder.path / "tensorboard"
        if run.step == settings.after and not run.finished:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the loader's threads down.
            with run.aside():
                self._trace.callback(log.info, "The profile is in %s.", folder / "plugins" / "profile")
                self._trace.enter_context(jax.profiler.trace(folder, profiler_options=options))
        elif run.step == settings.after + settings.steps:
            with run.aside():
                self._trace.close()

    def close(self) -> None:
        self._trace.close()
