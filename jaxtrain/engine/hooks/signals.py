"""Saving and stopping gracefully on Ctrl-C, or on the SIGTERM that announces a preemption."""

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

_sync_point_ids = count()  # JAX needs an id that only ever rises, which the step does not after a rollback.


class StopOnSignal(Hook):
    """Lets Ctrl-C or SIGTERM end the run at a step that is then saved. A second Ctrl-C ends the process at once.

    Several processes agree on the step through JAX's preemption service, which listens for SIGTERM itself.
    """

    def __init__(self) -> None:
        self._first_signal = 0
        self._stopping = False

    def start(self, run: Run) -> None:
        self._cleanup = ExitStack()
        self._is_distributed = jax.process_count() > 1
        if threading.current_thread() is not threading.main_thread():
            return  # Only the main thread may install signal handlers.
        handled_signals = [signal.SIGINT] if self._is_distributed else [signal.SIGINT, signal.SIGTERM]
        for number in handled_signals:
            previous_handler = signal.signal(number, self._record_signal)
            self._cleanup.callback(signal.signal, number, previous_handler)

        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._cleanup.callback(os.close, writer)
        previous_wakeup_fd = signal.set_wakeup_fd(writer)
        self._cleanup.callback(signal.set_wakeup_fd, previous_wakeup_fd)
        threading.Thread(target=self._listen_for_ctrl_c, args=(reader,), daemon=True).start()

    def _record_signal(self, number: int, frame: object) -> None:
        self._first_signal = self._first_signal or number

    def _listen_for_ctrl_c(self, reader: int) -> None:
        """Answers Ctrl-C from a thread, because Python runs no signal handler while the main thread compiles."""
        interrupted = False
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            while byte := pipe.read(1):
                if byte[0] != signal.SIGINT:
                    continue
                if interrupted:
                    os._exit(128 + signal.SIGINT)
                interrupted = True
                os.write(2, b"\nStopping once this step is saved. Press Ctrl-C again to stop at once.\n")
                if self._is_distributed:
                    os.kill(os.getpid(), signal.SIGTERM)  # The preemption service then tells the other processes.

    def after_step(self, run: Run) -> None:
        if self._is_distributed:
            self._stopping |= multihost_utils.reached_preemption_sync_point(next(_sync_point_ids))
        else:
            self._stopping |= self._first_signal > 0
        if self._stopping:
            number = max(multihost.gather(self._first_signal)) or signal.SIGTERM
            raise Interrupted(number, run.step, _best_score_sentence(run))

    def close(self) -> None:
        self._cleanup.close()


def _best_score_sentence(run: Run) -> str:
    if not run.best_step:
        return ""
    metric = f"{run.task.metric} on training data" if run.on_training_data else run.task.metric
    return f" The best {metric} is {run.best_value:.4f}, at step {run.best_step}."
