"""Whole runs of the toy recipe."""

import gzip
import json
import shutil
import signal
from dataclasses import replace

import jax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxtrain
from jaxtrain.engine.parallel import data_parallel
from jaxtrain.errors import Interrupted
from jaxtrain.storage.checkpoint import read_checkpoint
from jaxtrain.storage.checkpoint_manager import saved_steps
from jaxtrain.weights.selection import Weights
from tests import toy
from tests.support import assert_same_bits, learned, read_rows

MAKE_TASK = toy.make_task


class Crash(jaxtrain.Hook):
    """Leaves no chance to save."""

    def __init__(self, step):
        self.step = step

    def after_step(self, run):
        if run.step == self.step:
            raise SystemExit("crash")


def test_a_run_learns_and_fills_its_folder(whole):
    workdir, _ = whole
    rows, summary = read_rows(workdir), json.loads((workdir / "summary.json").read_text())
    assert [row["step"] for row in rows] == [4, 8, 12, 16, 20]
    names = ("loss", "lr", "grad_norm", "loss_scale", "skipped", "entry")
    assert {*(f"train/{name}" for name in names), "time/step_s", "time/data_wait_s", "memory/peak_gb"} < set(rows[0])
    assert summary["value"] == rows[-1]["eval/error"] < summary["baseline"] / 2
    assert (summary["metric"], summary["step"], summary["higher_is_better"]) == ("error", 20, False)
    assert saved_steps(workdir / "checkpoints") == [15, 20]
    assert (workdir / "pictures" / "train" / "blank_000020.jpg").exists()

    board = EventAccumulator(str(workdir / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([row["train/loss"] for row in rows])
    assert board.Images("train/blank")[0].step == 20


def test_a_run_compiles_once_per_phase_and_traces_the_chosen_steps(tmp_path, caplog):
    with jax.log_compiles():
        jaxtrain.train(toy.config(profile__after=3, profile__steps=2), tmp_path)
    assert sum(message.startswith("Compiling jit(train_step)") for message in caplog.messages) == 2
    [trace] = tmp_path.glob("tensorboard/plugins/profile/*/*.trace.json.gz")
    assert b"train_step" in gzip.decompress(trace.read_bytes())
    assert all(row["time/examples_per_s"] == pytest.approx(8 / row["time/step_s"]) for row in read_rows(tmp_path))


def test_a_crashed_run_resumes_to_the_bit(whole, tmp_path):
    with pytest.raises(SystemExit, match="crash"):
        jaxtrain.train(toy.config(), tmp_path, hooks=[Crash(14)])
    assert saved_steps(tmp_path / "checkpoints") == [5, 10]
    before = (tmp_path / "metrics.jsonl").read_text().splitlines()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')

    assert_same_bits(jaxtrain.train(toy.config(), tmp_path), whole[1])
    assert learned(read_rows(tmp_path)) == learned(read_rows(whole[0]))  # Row 12 needs the partial means of step 10.
    assert (tmp_path / "metrics.jsonl").read_text().splitlines()[:2] == before[:2]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_current_step(whole, tmp_path, number, status):
    class Signal(jaxtrain.Hook):
        def after_step(self, run):
            if run.step == 7:
                signal.raise_signal(number)

    with pytest.raises(Interrupted) as stop:
        jaxtrain.train(toy.config(), tmp_path, hooks=[Signal()])
    assert (stop.value.exit_status, saved_steps(tmp_path / "checkpoints")) == (status, [5, 7])
    assert_same_bits(jaxtrain.train(toy.config(), tmp_path), whole[1])
    assert learned(read_rows(tmp_path)) == learned(read_rows(whole[0]))


def test_a_failing_evaluation_costs_no_step(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, "evaluate", lambda variables: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxtrain.train(toy.config(eval_every=7), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [5, 7]


def test_stop_at_rescales_nothing(whole, tmp_path):
    assert jaxtrain.train(toy.config(stop_at=7), tmp_path).step == 7
    assert_same_bits(jaxtrain.train(toy.config(), tmp_path), whole[1])


def test_a_finished_run_is_left_alone(whole):
    workdir, state = whole
    before = {path: path.stat().st_mtime_ns for path in workdir.rglob("*")}
    assert_same_bits(jaxtrain.train(toy.config(), workdir), state)
    assert before == {path: path.stat().st_mtime_ns for path in workdir.rglob("*")}


def test_a_resume_with_other_settings_is_refused(whole):
    with pytest.raises(jaxtrain.UsageError, match=r"optimizer.lr is 0.5 but was 0.1"):
        jaxtrain.train(toy.config(optimizer__lr=0.5), whole[0])


@pytest.mark.parametrize(
    "overrides", [{}, {"parallel": "pmap"}, {"accumulate": 2}, {"parallel": "pmap", "accumulate": 4}]
)
def test_one_device_learns_the_same(whole, tmp_path, monkeypatch, overrides):
    if not overrides:
        monkeypatch.setattr(
            data_parallel, "all_devices", lambda: jax.sharding.Mesh(jax.devices()[:1], (data_parallel.AXIS,))
        )
    jaxtrain.train(toy.config(**overrides), tmp_path)
    for row, expected in zip(learned(read_rows(tmp_path)), learned(read_rows(whole[0])), strict=True):
        assert row == pytest.approx(expected, rel=1e-3)


def test_the_best_checkpoint_survives_rotation_and_resumes(tmp_path, monkeypatch):
    errors = iter([3.0, 1.0, 2.0, float("nan"), 1.0, 4.0, 5.0])
    monkeypatch.setattr(toy, "evaluate", lambda variables: jaxtrain.Evaluation({"error": next(errors)}))
    for stop_at in (9, 0):
        jaxtrain.train(toy.config(eval_every=3, checkpoint__keep=1, stop_at=stop_at), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [6, 20]
    assert json.loads((tmp_path / "summary.json").read_text())["best"] == {"value": 1.0, "step": 6}
    assert [row["eval/error"] for row in read_rows(tmp_path) if row["step"] == 12] == [None]


def test_a_users_hook_reports_stops_the_run_and_is_checkpointed(tmp_path):
    class Countdown(jaxtrain.Hook):
        calls = 0

        def after_step(self, run):
            self.calls += 1
            if self.calls == 9:
                run.scalars["mine/calls"], run.stop_at = self.calls, run.step

        def state(self):
            return self.calls

        def restore(self, state):
            self.calls = state

    for stop_at in (6, 0):
        jaxtrain.train(toy.config(stop_at=stop_at), tmp_path, hooks=[Countdown()])
    last = read_rows(tmp_path)[-1]
    assert (last["step"], last["mine/calls"]) == (9, 9)
    assert "eval/error" in last
    assert read_checkpoint(tmp_path / "checkpoints" / "9").progress["hooks"]["Countdown"] == 9


def test_a_batch_that_does_not_divide_is_refused(tmp_path):
    with pytest.raises(jaxtrain.UsageError, match=r"batch_size=8 does not divide .* accumulate=3"):
        jaxtrain.train(toy.config(accumulate=3), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_failed_last_evaluation_is_not_passed_over_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(toy, "evaluate", lambda variables: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxtrain.train(toy.config(), tmp_path)
    assert jaxtrain.train(toy.config(), tmp_path).step == 20
    assert "--mode=eval" in caplog.text


def extended(monkeypatch, **fields):
    monkeypatch.setattr(toy, "make_task", lambda config: replace(MAKE_TASK(config), **fields))


def test_a_resume_takes_only_the_changes_that_the_task_allows_and_keeps_its_metric(tmp_path, monkeypatch):
    def config(weights, stop_at=0):
        with_loss = toy.config(stop_at=stop_at)
        with with_loss.unlocked():
            with_loss.loss = {"weights": weights}
        return with_loss

    jaxtrain.train(config([1], stop_at=2), tmp_path)
    with pytest.raises(jaxtrain.UsageError, match=r"loss.weights is \[2\]"):
        jaxtrain.train(config([2]), tmp_path)
    extended(monkeypatch, higher_is_better=True)
    with pytest.raises(jaxtrain.UsageError, match=r"the lowest error, .* the highest error"):
        jaxtrain.train(config([1]), tmp_path)
    extended(monkeypatch, may_change_on_resume=["loss.*"])
    assert jaxtrain.train(config([2], stop_at=3), tmp_path).step == 3


@pytest.mark.parametrize(
    ("overrides", "fields", "message"),
    [
        ({"optimizer__frozen": ["hidden"]}, {}, "matches no variable.*hidden.kernel"),
        ({"ema__match": ["out.*"]}, {}, "matches no variable.*params.out.kernel"),
        ({}, {"metric": ""}, "must name one of the scores"),
        ({}, {"init": lambda key: toy.init(key) | {"other": {"out": {"scale": 1.0}}}}, "both be saved as out.weight"),
    ],
)
def test_what_would_go_wrong_in_silence_or_late_is_refused_at_the_start(
    tmp_path, monkeypatch, overrides, fields, message
):
    extended(monkeypatch, **fields)
    with pytest.raises(jaxtrain.UsageError, match=message):
        jaxtrain.train(toy.config(**overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_may_lie_in_a_folder_called_checkpoints(whole, tmp_path):
    run = shutil.copytree(whole[0], tmp_path / "checkpoints/mine")
    assert Weights(run).settings() == Weights(run / "checkpoints/20").settings() != {}
