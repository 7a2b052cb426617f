"""Writing the logs: `metrics.jsonl`, `summary.json`, `pictures/`, TensorBoard, and the progress bar."""

import logging
import re
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from jaxtrain.data.images import picture_file, write_picture
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.storage.run_folder import write_json

log = logging.getLogger(__name__)
_PROGRESS_BAR_METRICS = re.compile(r"train/(.*/loss|loss|smoothed_loss|lr|grad_norm)")


class WriteReports(Hook):
    """Writes each step's scalars, pictures and summary.

    If the disk is full, training goes on, and the unwritten rows of `metrics.jsonl` wait for the next attempt.
    """

    def __init__(self, pictures_to_keep: int):
        self._pictures_to_keep = pictures_to_keep

    def start(self, run: Run) -> None:
        run.folder.drop_metrics_after(run.step or -1)  # A start from step 0 scores the initial weights anew.
        self._unwritten_rows: list[dict[str, Any]] = []
        events_file = run.folder.path / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        events_file.parent.mkdir(exist_ok=True)
        # TensorBoard's EventFileWriter is avoided, because it writes nothing more once a full disk kills its thread.
        self._tensorboard = RecordWriter(events_file.open("wb"))
        self._write_event(0, file_version="brain.Event:2")
        # This event makes TensorBoard hide its earlier values for the steps that a resumed run takes again.
        self._write_event(run.step + 1, session_log=SessionLog(status=SessionLog.START))
        self.after_step(run)

    def after_step(self, run: Run) -> None:
        if run.scalars:
            self._unwritten_rows.append(run.row)
        if not (run.scalars or run.pictures):
            return
        try:
            self._write(run)
        except OSError as error:
            log.warning("Could not write the report of step %d in %s: %s.", run.step, run.folder.path, error)

    def _write(self, run: Run) -> None:
        run.folder.append_metrics(self._unwritten_rows)
        self._unwritten_rows = []
        if run.summary:
            write_json(run.folder.summary_file, run.summary)
            run.summary = {}
        values: list[dict] = [{"tag": name, "simple_value": float(value)} for name, value in run.scalars.items()]
        for name, picture in run.pictures.items():
            file = picture_file(run.folder.path / "pictures", f"{name}_{run.step:06d}", picture)
            write_picture(file, picture)
            if self._pictures_to_keep:  # TensorBoard gets none then, because nothing can be deleted from its file.
                _delete_older_pictures(file, self._pictures_to_keep)
            else:
                height, width = picture.shape[:2]
                image = {"height": height, "width": width, "encoded_image_string": file.read_bytes()}
                values.append({"tag": name, "image": image})
        self._write_event(run.step, summary={"value": values})
        self._tensorboard.flush()

    def _write_event(self, step: int, **content: Any) -> None:
        self._tensorboard.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def close(self) -> None:
        with suppress(OSError):  # The error was already logged when the same bytes first failed.
            self._tensorboard.close()


class PassOnReports(Hook):
    """Calls the other hooks' `after_report`, once a step's row is complete."""

    def __init__(self, hooks: Sequence[Hook]):
        self._hooks = hooks

    def start(self, run: Run) -> None:
        self.after_step(run)

    def after_step(self, run: Run) -> None:
        for hook in self._hooks if run.scalars else ():
            hook.after_report(run, run.row)


def _delete_older_pictures(latest: Path, keep: int) -> None:
    """Of the files `KIND_STEP` beside `latest` that have its kind, deletes all but the last `keep`."""
    kind = latest.stem.rpartition("_")[0]
    files_by_step = {file.stem.removeprefix(f"{kind}_"): file for file in latest.parent.iterdir()}
    steps = sorted(filter(str.isdecimal, files_by_step), key=int)
    for step in steps[:-keep]:
        files_by_step[step].unlink()


class ProgressBar(Hook):
    """Shows the progress, the loss, the learning rate and the gradient norm on stderr."""

    def start(self, run: Run) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(logging_redirect_tqdm([logging.getLogger("jaxtrain")]))
        refresh_interval_s = 0.2 if sys.stderr.isatty() else 30  # A log file keeps every refresh.
        bar = tqdm(total=run.stop_at, initial=run.step, unit="step", mininterval=refresh_interval_s, smoothing=0.05)
        self._bar = self._stack.enter_context(bar)

    def after_step(self, run: Run) -> None:
        names = filter(_PROGRESS_BAR_METRICS.fullmatch, run.scalars)
        if postfix := {name.removeprefix("train/"): run.scalars[name] for name in names}:
            self._bar.set_postfix(postfix, refresh=False)
        with suppress(OSError):  # The log may be a file on a full disk.
            self._bar.update()

    def close(self) -> None:
        with suppress(OSError):
            self._stack.close()
