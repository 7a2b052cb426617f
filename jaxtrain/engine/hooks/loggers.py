"""Sending a run's config, curves and pictures to the experiment trackers in `log_to`."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Mapping
from pathlib import PurePath

from jaxtrain.config.loading import flatten
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.errors import UsageError, import_extra

log = logging.getLogger(__name__)
_PROJECT = "jaxtrain"
_MLFLOW_ID_TAG = "jaxtrain.id"
_MLFLOW_MAX_PARAMETER_LENGTH = 500


class _Logger(Hook):
    """A tracker that cannot be reached at the start is an error. Later on, it must not end a run."""

    name: str

    def start(self, run: Run) -> None:
        record = run.folder.read_record()
        run_id = record.id or hashlib.sha256(os.fsencode(record.folder)).hexdigest()[:32]  # Format 1 has no id.
        self._run = run
        try:
            self._open(run, run_id, PurePath(record.folder).name)
        except Exception as error:  # The trackers and their back ends each raise their own types.
            raise UsageError(f"Cannot start log_to={self.name}: {error}") from error

    def after_report(self, run: Run, values: Mapping[str, float]) -> None:
        try:
            self._send(run, {key: float(value) for key, value in values.items() if key != "step"})
        except Exception as error:
            log.warning("Could not send step %d to %s: %r.", run.step, self.name, error)

    def close(self) -> None:
        try:
            self._finish(succeeded=self._run.finished and not self._run.failure)
        except Exception as error:
            log.warning("Could not close the run in %s: %r.", self.name, error)

    def _open(self, run: Run, run_id: str, title: str) -> None:
        raise NotImplementedError

    def _send(self, run: Run, values: dict[str, float]) -> None:
        raise NotImplementedError

    def _finish(self, succeeded: bool) -> None:
        raise NotImplementedError


class LogToWandb(_Logger):
    name = "wandb"

    def __init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = import_extra("wandb", "wandb", "log_to=wandb")

    def _open(self, run: Run, run_id: str, title: str) -> None:
        self._session = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            id=run_id,
            name=os.environ.get("WANDB_NAME", title),
            resume="allow",
            config=run.config.to_dict(),
            allow_val_change=True,
        )
        # W&B drops a row whose own step does not rise, and a resumed run repeats the steps since its checkpoint.
        self._session.define_metric("*", step_metric="step")

    def _send(self, run: Run, values: dict[str, float]) -> None:
        pictures = {f"pictures/{name}": self._wandb.Image(picture) for name, picture in run.pictures.items()}
        self._session.log({"step": run.step, **values, **pictures})

    def _finish(self, succeeded: bool) -> None:
        self._session.finish(exit_code=0 if succeeded else 1)


class LogToMlflow(_Logger):
    name = "mlflow"

    def __init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = import_extra("mlflow", "mlflow", "log_to=mlflow")

    def _open(self, run: Run, run_id: str, title: str) -> None:
        client = self._client = self._mlflow.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        if earlier := client.search_runs([experiment_id], f"tags.`{_MLFLOW_ID_TAG}` = '{run_id}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
        else:
            self._id = client.create_run(experiment_id, tags={_MLFLOW_ID_TAG: run_id}, run_name=title).info.run_id
            # MLflow's parameters cannot change, so only the artifact follows a resume with other settings.
            parameters = [
                self._mlflow.entities.Param(_mlflow_key(key), str(value)[:_MLFLOW_MAX_PARAMETER_LENGTH])
                for key, value in flatten(run.config).items()
            ]
            client.log_batch(self._id, params=parameters)
        client.log_artifact(self._id, str(run.folder.config_file))

    def _send(self, run: Run, values: dict[str, float]) -> None:
        now = time.time_ns() // 10**6
        metrics = [self._mlflow.entities.Metric(_mlflow_key(key), x, now, run.step) for key, x in values.items()]
        self._client.log_batch(self._id, metrics=metrics)
        for name, picture in run.pictures.items():
            self._client.log_image(self._id, picture, key=_mlflow_key(name), step=run.step, synchronous=True)

    def _finish(self, succeeded: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if succeeded else "KILLED")


def _mlflow_key(name: str) -> str:
    """MLflow refuses most punctuation, such as that in "J&F"."""
    return re.sub(r"[^\w./ -]", "_", name)


LOGGERS = {logger.name: logger for logger in (LogToWandb, LogToMlflow)}
