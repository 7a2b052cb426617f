"""`log_to`, with MLflow's local store and W&B's offline mode. Each test refuses any connection to another machine."""

import json
import socket
import struct
from dataclasses import replace

import pytest

import jaxtrain
from tests import toy
from tests.support import read_rows

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    looked_up, look_up = [], socket.getaddrinfo

    def only_loopback(host, *arguments, **keywords):
        if host not in ("localhost", "127.0.0.1"):
            looked_up.append(host)
            raise socket.gaierror
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert looked_up == []


def with_punctuation(config):
    return replace(toy.make_task(config), evaluator=lambda: lambda _: jaxtrain.Evaluation({"J&F": 0.5}), metric="J&F")


def train_in_two_parts(logger):
    for stop_at in (8, 0):
        jaxtrain.train(toy.config(log_to=[logger], stop_at=stop_at), "mine", task=with_punctuation)


def test_mlflow_gets_one_run_with_the_config_the_curves_and_the_pictures(tmp_path):
    client = pytest.importorskip("mlflow").MlflowClient()
    train_in_two_parts("mlflow")
    [run] = client.search_runs([client.get_experiment_by_name("jaxtrain").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["optimizer.lr"]) == ("mine", "FINISHED", "0.1")
    curve = {point.step: point.value for point in client.get_metric_history(run.info.run_id, "train/loss")}
    assert curve == {row["step"]: row["train/loss"] for row in read_rows(tmp_path / "mine")}
    assert run.data.metrics["eval/J_F"] == 0.5
    pictures = [file.path for file in client.list_artifacts(run.info.run_id, "images")]
    assert sum(name.endswith(".png") for name in pictures) == 2


def wandb_records(file):
    """Reads the LevelDB log that W&B writes offline: blocks of 32 KB, with fragments that have 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 2**15) < 7:
            position += left
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or its last fragment.
            yield Record.FromString(pending)
            pending = b""


def test_wandb_gets_one_run_with_the_config_the_curves_and_the_pictures(tmp_path):
    wandb = pytest.importorskip("wandb")
    try:
        train_in_two_parts("wandb")
    finally:
        wandb.teardown()
    records = [record for file in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for record in wandb_records(file)]
    runs = [record.run for record in records if record.HasField("run")]
    assert {(run.run_id, run.display_name) for run in runs} == {(runs[0].run_id, "mine")}
    assert {item.key: item.value_json for item in runs[0].config.update}["steps"] == "20"
    histories = (record.history.item for record in records if record.HasField("history"))
    rows = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in x} for x in histories]
    expected = {row["step"]: row["train/loss"] for row in read_rows(tmp_path / "mine")}
    assert {row["step"]: row["train/loss"] for row in rows} == expected
    assert rows[-1]["eval/J&F"] == 0.5
    assert len(list(tmp_path.glob("wandb/offline-*/files/media/images/pictures/train/blank*"))) == 2
