"""Where reports go: the terminal, `metrics.jsonl`, TensorBoard and `pictures/`."""

import logging
import sys
from contextlib import ExitStack

from tensorboardX import SummaryWriter
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from jaxtrain.data.images import write_picture
from jaxtrain.engine.loop import Hook, Run

_ON_THE_BAR = ("loss", "lr", "grad_norm")


class WriteReports(Hook):
    def start(self, run: Run) -> None:
        run.folder.drop_metrics_after(run.step)
        # purge_step hides the events of the steps that this run takes again.
        self._board = SummaryWriter(str((run.folder.path / "tensorboard").resolve()), purge_step=run.step + 1)

    def after_step(self, run: Run) -> None:
        if run.scalars:
            run.folder.append_metrics({"step": run.step, **dict(sorted(run.scalars.items()))})
        for name, value in run.scalars.items():
            self._board.add_scalar(name, value, run.step)
        for name, picture in run.pictures.items():
            self._board.add_image(name, picture, run.step, dataformats="HWC")
            write_picture(run.folder.path / "pictures" / f"{name}_{run.step:06d}.jpg", picture)
        if run.scalars or run.pictures:
            self._board.flush()

    def close(self) -> None:
        self._board.close()


class ProgressBar(Hook):
    def start(self, run: Run) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(logging_redirect_tqdm([logging.getLogger("jaxtrain")]))
        interval = 0.2 if sys.stderr.isatty() else 30  # A log file keeps every refresh.
        bar = tqdm(total=run.stop_at, initial=run.step, unit="step", mininterval=interval, smoothing=0.05)
        self._bar = self._stack.enter_context(bar)

    def after_step(self, run: Run) -> None:
        shown = {name: value for name, value in run.scalars.items() if name.rpartition("/")[2] in _ON_THE_BAR}
        if shown:
            self._bar.set_postfix({name.removeprefix("train/"): value for name, value in shown.items()}, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._stack.close()
