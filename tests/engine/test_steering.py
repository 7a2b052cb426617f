"""Whole runs of the toy recipe under the settings that steer or watch them."""

import json
from dataclasses import replace

import numpy as np
import pytest

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.errors import Failure
from tests import toy
from tests.support import assert_same_bits, learned, read_rows, reference

PLATEAUS = {name: case for name, case in reference("engine/schedules.json").items() if name.startswith("plateau")}
CONSTANT = {"schedule.name": "constant", "schedule.warmup_ratio": 0.0, "picture_every": -1}


def scripted(monkeypatch, errors):
    errors = iter(errors)
    monkeypatch.setattr(toy, "evaluate", lambda variables: jaxtrain.Evaluation({"error": next(errors)}))


def with_entries(task, config):
    def loss(variables, batch, context):
        return toy.loss(variables, batch, context)._replace(metrics={"entry": jaxtrain.PerExample(batch["entry"])})

    def summarise(epoch):
        return {"distinct": len(set(epoch["entry"].tolist())), "count": len(epoch["entry"])}

    return replace(task, objectives={"fit": replace(task.objectives["fit"], loss=loss)}, summarise_epoch=summarise)


def scoring_the_split(task, config):
    return replace(task, evaluator=lambda: lambda variables: jaxtrain.Evaluation({"error": len(config.data.split)}))


@pytest.mark.parametrize("name", PLATEAUS)
def test_the_plateau_schedule_follows_pytorch_across_a_resume(tmp_path, monkeypatch, name):
    case = PLATEAUS[name]
    scripted(monkeypatch, case["metric"])
    settings = {key: value for key, value in case["args"].items() if key != "threshold_mode"}
    settings |= {"metric": "eval/error", "relative": "threshold_mode" not in case["args"]}
    plateau = {f"plateau.{key}": value for key, value in settings.items()}
    for stop_at in (9, 0):
        jaxtrain.train(toy.config(steps=24, eval_every=1, stop_at=stop_at, **CONSTANT, **plateau), tmp_path)
    np.testing.assert_allclose([row["train/lr"] for row in read_rows(tmp_path)], case["lr"], rtol=1e-5)


def test_a_plateau_of_the_loss_slows_the_weights_wherever_the_run_stopped(tmp_path):
    plateau = {"metric": "train/loss", "every": 3, "patience": 0, "threshold": 0.99, "factor": 0.0}
    settings = CONSTANT | {f"plateau.{key}": value for key, value in plateau.items()}
    at_six = jaxtrain.train(toy.config(**settings, stop_at=6), tmp_path / "short")
    whole = jaxtrain.train(toy.config(**settings), tmp_path / "whole")
    assert_same_bits(whole.variables["params"], at_six.variables["params"])
    for stop_at in (4, 0):
        parts = jaxtrain.train(toy.config(**settings, stop_at=stop_at), tmp_path / "parts")
    assert_same_bits(parts, whole)


@pytest.mark.parametrize(("errors", "last"), [([3, 2, 1.95, 1, 0.99, 0.95], 12), ([3, float("nan")], 4)])
def test_an_early_stop_is_final(tmp_path, monkeypatch, errors, last):
    scripted(monkeypatch, errors)
    config = toy.config(eval_every=2, early_stop__patience=2, early_stop__min_delta=0.1)
    assert jaxtrain.train(config, tmp_path).step == jaxtrain.train(config, tmp_path).step == last
    assert jaxtrain.saved_checkpoints(tmp_path)[-1] == read_rows(tmp_path)[-1]["step"] == last


@pytest.mark.parametrize(("cumulative", "last"), [(True, 20), (False, 6)])
def test_small_gains_add_up_or_raise_the_best(tmp_path, monkeypatch, cumulative, last):
    scripted(monkeypatch, 1 - 0.06 * np.arange(10))
    settings = {"patience": 4, "in_steps": True, "min_delta": 0.1, "cumulative": cumulative}
    config = toy.config(eval_every=2, **{f"early_stop.{key}": x for key, x in settings.items()})
    assert jaxtrain.train(config, tmp_path).step == last


def test_only_the_latest_pictures_stay(tmp_path):
    jaxtrain.train(toy.config(picture_every=4, picture_keep=2), tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("pictures/train/*")) == ["blank_000016", "blank_000020"]


def test_the_period_of_evaluation_changes(tmp_path):
    jaxtrain.train(toy.config(eval_every=2, eval_changes=[2, 7, 15, 3]), tmp_path)
    assert [row["step"] for row in read_rows(tmp_path) if "eval/error" in row] == [2, 7, 14, 18, 20]


def test_the_grace_period_uses_no_patience(tmp_path, monkeypatch):
    scripted(monkeypatch, [1.0] * 10)
    assert jaxtrain.train(toy.config(eval_every=2, early_stop__patience=2, early_stop__grace=4), tmp_path).step == 12


@pytest.mark.parametrize(("drop_last", "ends"), [(False, [3, 5, 8, 10]), (True, [2, 4, 6, 8])])
def test_durations_in_epochs(tmp_path, drop_last, ends):
    class Epochs(jaxtrain.Hook):
        def after_epoch(self, run):
            seen.append(run.step)

    seen, settings = [], {"batch_size": 4, "data.drop_last": drop_last, "eval_epochs": 2.0, "checkpoint.keep": 9}
    jaxtrain.train(toy.config(epochs=4.0, checkpoint__epochs=2.0, **settings), tmp_path, hooks=[Epochs()])
    assert seen == ends
    assert [row["step"] for row in read_rows(tmp_path) if "eval/error" in row] == ends[1::2]
    assert jaxtrain.saved_checkpoints(tmp_path) == ends[1::2]
    assert main([f"--workdir={tmp_path}", "--config.epochs=6"]) == 0
    assert read_rows(tmp_path)[-1]["step"] == ends[-1] * 1.5


def test_an_epochs_examples_are_gathered_from_devices_and_micro_batches_and_survive_a_resume(tmp_path):
    settings = {"batch_size": 4, "accumulate": 2, "data.drop_last": True, "extend": [f"{__file__}:with_entries"]}
    for stop_at in (3, 4):
        jaxtrain.train(toy.config(stop_at=stop_at, **settings), tmp_path)
    rows = [
        (row["step"], row["epoch/distinct"], row["epoch/count"]) for row in read_rows(tmp_path) if "epoch/count" in row
    ]
    assert rows == [(2, 8, 8), (4, 8, 8)]


def test_several_splits_saves_after_evaluations_smoothing_debugging_and_history(tmp_path):
    settings = {"data.more_splits": ["other"], "extend": [f"{__file__}:scoring_the_split"], "debug_every": 10}
    settings |= {"checkpoint.evaluations_from": 12, "checkpoint.every": 0, "checkpoint.keep": 9, "history": True}
    jaxtrain.train(toy.config(log_every=1, eval_every=4, **settings), tmp_path)
    rows = learned(read_rows(tmp_path))
    assert (rows[-1]["eval/error"], rows[-1]["eval/other/error"]) == (3, 5)
    assert jaxtrain.saved_checkpoints(tmp_path) == [4, 12, 16, 20]
    smoothed = rows[0]["train/loss"]
    for row in rows:
        smoothed = 0.985 * smoothed + 0.015 * row["train/loss"]
        assert row["train/smoothed_loss"] == pytest.approx(smoothed)
    sizes = json.loads((tmp_path / "debug/000010.json").read_text())["gradients"]["fit"]["hidden.kernel"]
    assert 0 < sizes["mean"] < sizes["max"] < sizes["norm"]
    assert {"fit_000010.jpg", "fit_000020.jpg", "main_000020.jpg"} < {x.name for x in tmp_path.glob("pictures/*/*")}


def test_training_stops_below_the_scales_floor(tmp_path):
    scale = {"loss_scale.initial": 2.0**127, "loss_scale.floor": 2.0**126}
    with pytest.raises(Failure, match=r"At step 4 .* below loss_scale.floor"):
        jaxtrain.train(toy.config(precision="fp16", **scale), tmp_path)
    assert jaxtrain.saved_checkpoints(tmp_path) == [4]


@pytest.mark.parametrize(
    ("settings", "other"),
    [
        ("optimizer.dampening=0.5", "optimizer.name"),
        ("optimizer.dampening=0.5 optimizer.name=sgd", "optimizer.nesterov"),
        ("optimizer.clip_only=out.* optimizer.clip=0", "optimizer.clip="),
        ("optimizer.sam_running_statistics=true", "optimizer.sam="),
        ("schedule.name=onecycle schedule.restarts=2", "schedule.restarts"),
        ("schedule.name=onecycle schedule.per_epoch=true", "schedule.per_epoch"),
        ("loss_scale.replays=3 precision=bf16", "precision"),
        ("loss_scale.floor=1e9", "loss_scale.initial"),
        ("early_stop.patience=2", "eval_every"),
        ("plateau.metric=eval/error", "eval_every"),
        ("plateau.metric=train/entry", "plateau.mode"),
        ("plateau.min_lr=1 plateau.metric=train/loss", "optimizer.lr"),
        ("epochs=3 steps=10", "steps"),
        ("ema.decay=0.9 ema.ratio=0.1", "ema.ratio"),
        ("data.drop_last=true batch_size=16", "batch_size"),
    ],
)
def test_settings_that_clash_are_both_named_at_start(tmp_path, capsys, settings, other):
    assert (
        main([f"--config={toy.__file__}", f"--workdir={tmp_path}/run", *(f"--config.{x}" for x in settings.split())])
        == 2
    )
    message = capsys.readouterr().err
    assert settings.partition("=")[0] in message
    assert other in message
    assert not (tmp_path / "run").exists()
