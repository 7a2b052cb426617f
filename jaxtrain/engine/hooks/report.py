"""Where reports go: the terminal, `metrics.jsonl`, `summary.json`, TensorBoard and `pictures/`."""

import logging
import re
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from jaxtrain.data.images import picture_file, write_picture
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.storage.run_folder import write_json

log = logging.getLogger(__name__)
_ON_THE_BAR = re.compile(r"train/(.*/loss|loss|smoothed_loss|lr|grad_norm)")


class WriteReports(Hook):
    """On a full disk training goes on, and the rows wait for the next report."""

    def start(self, run: Run) -> None:
        run.folder.drop_metrics_after(run.step)
        self._rows: list[dict[str, Any]] = []
        events = run.folder.path / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        events.parent.mkdir(exist_ok=True)
        # Not EventFileWriter: when its thread dies of a full disk, it writes nothing more.
        self._board = RecordWriter(events.open("wb"))
        self._event(0, file_version="brain.Event:2")
        # Hides the events of the steps that this run takes again.
        self._event(run.step + 1, session_log=SessionLog(status=SessionLog.START))

    def after_step(self, run: Run) -> None:
        if run.scalars:
            self._rows.append({"step": run.step, **dict(sorted(run.scalars.items()))})
        if not (run.scalars or run.pictures):
            return
        try:
            self._write(run)
        except OSError as error:
            log.warning("Could not write the report of step %d in %s: %s.", run.step, run.folder.path, error)

    def _write(self, run: Run) -> None:
        run.folder.append_metrics(self._rows)
        self._rows = []
        if run.summary:
            write_json(run.folder.summary_file, run.summary)
            run.summary = {}
        values: list[dict] = [{"tag": name, "simple_value": float(value)} for name, value in run.scalars.items()]
        for name, picture in run.pictures.items():
            write_picture(
                file := picture_file(run.folder.path / "pictures", f"{name}_{run.step:06d}", picture), picture
            )
            if keep := run.config.picture_keep:
                kind = file.stem.rpartition("_")[0]
                by_step = {x.stem.removeprefix(f"{kind}_"): x for x in file.parent.iterdir()}
                for step in sorted(filter(str.isdecimal, by_step), key=int)[:-keep]:
                    by_step[step].unlink()
                continue
            image = {"height": len(picture), "width": picture.shape[1], "encoded_image_string": file.read_bytes()}
            values.append({"tag": name, "image": image})
        self._event(run.step, summary={"value": values})
        self._board.flush()

    def _event(self, step: int, **content: Any) -> None:
        self._board.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def close(self) -> None:
        with suppress(OSError):  # It was reported when the same bytes first failed.
            self._board.close()


class ProgressBar(Hook):
    def start(self, run: Run) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(logging_redirect_tqdm([logging.getLogger("jaxtrain")]))
        interval = 0.2 if sys.stderr.isatty() else 30  # A log file keeps every refresh.
        bar = tqdm(total=run.stop_at, initial=run.step, unit="step", mininterval=interval, smoothing=0.05)
        self._bar = self._stack.enter_context(bar)

    def after_step(self, run: Run) -> None:
        shown = {name: value for name, value in run.scalars.items() if _ON_THE_BAR.fullmatch(name)}
        if shown:
            self._bar.set_postfix({name.removeprefix("train/"): value for name, value in shown.items()}, refresh=False)
        with suppress(OSError):  # The log may be a file on a full disk.
            self._bar.update()

    def close(self) -> None:
        with suppress(OSError):
            self._stack.close()
