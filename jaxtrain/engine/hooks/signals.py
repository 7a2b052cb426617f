"""Stopping in order when asked to."""

import os
import signal
import threading
from contextlib import ExitStack
from itertools import count

import jax
from jax.experimental import multihost_utils

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost
from jaxtrain.errors import Interrupted

_calls = count()  # JAX wants a number that only rises, which the step is not after a rollback.


class StopOnSignal(Hook):
    """Lets Ctrl-C or SIGTERM end the run at a step that is then saved. A second Ctrl-C ends the process at once.

    Several processes agree on the step through JAX's preemption service, which listens for SIGTERM itself.
    """

    _received = 0
    _stopping = False

    def start(self, run: Run) -> None:
        self._stack, self._alone = ExitStack(), jax.process_count() == 1
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM) if self._alone else (signal.SIGINT,):
            self._stack.callback(signal.signal, number, signal.signal(number, self._note))
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._stack.callback(os.close, writer)
        self._stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        threading.Thread(target=self._listen, args=(reader,), daemon=True).start()

    def _note(self, number: int, frame: object) -> None:
        self._received = self._received or number

    def _listen(self, reader: int) -> None:
        """In a thread, because Python runs no handler while the main thread compiles."""
        interrupted = False
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            while number := pipe.read(1):
                if number[0] != signal.SIGINT:
                    continue
                if interrupted:
                    os._exit(128 + signal.SIGINT)
                interrupted = True
                os.write(2, b"\nStopping once this step is saved. Press Ctrl-C again to stop at once.\n")
                if not self._alone:
                    os.kill(os.getpid(), signal.SIGTERM)

    def after_step(self, run: Run) -> None:
        self._stopping |= (
            self._received > 0 if self._alone else multihost_utils.reached_preemption_sync_point(next(_calls))
        )
        if self._stopping:
            metric = run.task.metric + " on training data" * run.on_training_data
            best = f" The best {metric} is {run.best_value:.4f}, at step {run.best_step}." if run.best_step else ""
            raise Interrupted(max(multihost.gather(self._received)) or signal.SIGTERM, run.step, best)

    def close(self) -> None:
        self._stack.close()
