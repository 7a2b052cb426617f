"""Stopping in order when asked to."""

import signal
import threading
from typing import Any

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.errors import Interrupted


class StopOnSignal(Hook):
    """Lets Ctrl-C or SIGTERM end the run after the current step, which is saved. A second signal ends it at once."""

    def start(self, run: Run) -> None:
        self._received = 0
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}

    def _note(self, number: int, frame: Any) -> None:
        self._received = number
        signal.signal(number, signal.SIG_DFL)

    def after_step(self, run: Run) -> None:
        if self._received:
            raise Interrupted(self._received, run.step)

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
