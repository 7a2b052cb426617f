"""The command line, on the toy recipe, and its answers to bad input."""

import json
import logging
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxtrain.cli import main
from jaxtrain.storage.checkpoint import read_checkpoint
from tests import toy
from tests.support import ROOT

TOY = f"--config={toy.__file__}"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    assert main([TOY, f"--workdir={workdir}", "--config.eval_every", "10"]) == 0
    return workdir


def test_the_same_command_resumes_and_so_does_the_folder_alone(tmp_path):
    assert main([TOY, "--config.stop_at=3"]) == main([TOY, "--config.stop_at=6"]) == 0
    assert main(["--workdir=runs/toy", "--config.stop_at=0"]) == 0
    assert json.loads((tmp_path / "runs/toy/summary.json").read_text())["step"] == 20


@pytest.mark.parametrize(
    ("flags", "step", "averaged"), [([], 20, True), (["--noema"], 20, False), (["--checkpoint=15"], 15, True)]
)
def test_export_takes_the_chosen_weights_and_says_which(run, caplog, flags, step, averaged):
    caplog.set_level(logging.INFO, "jaxtrain")
    assert main(["--mode=export", f"--workdir={run}", "--output=new/model.safetensors", *flags]) == 0
    expected = read_checkpoint(run / "checkpoints" / str(step)).variables(averaged)["params.hidden.kernel"]
    np.testing.assert_array_equal(safetensors.numpy.load_file("new/model.safetensors")["hidden.weight"], expected.T)
    assert f"{step} ({'EMA' if averaged else 'not averaged'})" in caplog.text


def test_every_kind_of_weights_evaluates_alike(run, tmp_path):
    config = (run / "config.json").read_bytes()
    main(["--mode=export", f"--workdir={run}", "--output=model.safetensors"])
    summary = json.loads((run / "summary.json").read_text())
    for flags, expected in (
        ([f"--workdir={run}", "--config.seed=1"], summary["value"]),
        ([f"--weights={run}/checkpoints/20"], summary["value"]),
        ([TOY, "--weights=model.safetensors"], summary["value"]),
        ([f"--weights={run}", "--checkpoint=best"], summary["best"]["value"]),
    ):
        assert main(["--mode=eval", "--output=scores.json", *flags]) == 0
        assert json.loads((tmp_path / "scores.json").read_text())["error"] == expected
    assert (run / "config.json").read_bytes() == config


def test_training_and_its_average_start_from_the_weights(run, tmp_path):
    assert main([TOY, f"--weights={run}", "--config.optimizer.lr=0", "--config.steps=1"]) == 0
    fine_tuned = read_checkpoint(tmp_path / "runs/toy_optimizer.lr=0.0_steps=1/checkpoints/1")
    expected = read_checkpoint(run / "checkpoints/20").variables(averaged=True)["params.out.kernel"]
    for averaged in (False, True):
        np.testing.assert_array_equal(fine_tuned.variables(averaged)["params.out.kernel"], expected)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "Pass --config"),
        ("--config=voss", "Unknown config 'voss'. Choose from: vos"),
        ("--config=none.py", "no config file none.py"),
        ("--config=vos:r18_deaot", "r18_deaott"),
        ("--config=vos:aott,aots", "aott and aots each name a model"),
        ("--config=vos --config.optimiser.lr=1", "Did you mean: optimizer.lr"),
        ("--config=vos --config.steps=1.5", "steps must be a whole number"),
        ("--config=vos --config.steps=0", "steps must be from 1"),
        ("--config=vos --config.schedule.restarts=0", "schedule.restarts must be at least 1"),
        ("--config=vos --config.optimizer.lr=1e-6", "is below schedule.min_lr"),
        ("--config=vos --mode=eval --output=other.safetensors/a.json", "Cannot write --output"),
        ("--config=vos --config.steps", "needs a value"),
        ("--config=vos --config.precision=fp8", "Unknown precision 'fp8'"),
        ("--config=vos --config.parallel=jit", "Unknown parallel 'jit'"),
        ("--config=vos --config.optimizer.name=adamv", "Did you mean: adam, adamw"),
        ("--config=vos --config.data.augmentation=v3", "Unknown data.augmentation"),
        ("--config=vos --config.data.crop=100", "Use 97 or 113"),
        ("--config=vos --config.accumulate=3", "batch_size=8 does not divide"),
        ("--config=vos --config.data.root=nowhere", "data.root=nowhere is not a folder"),
        ("--config=vos --config.data.root=empty", "data.root=empty holds no"),
        ("--config=vos --config.model.pretrained=none.safetensors", "none.safetensors"),
        ("--config=vos --weights=nowhere", "no weights at nowhere"),
        ("--config=vos --weights=other.safetensors", "Missing tensors: "),
        ("--config=vos --weights=other.safetensors", "decoder.conv_out.bias is (3,), not (5,)"),
        ("--config=vos --mode=eval --workdir=empty", "empty holds no checkpoint"),
        ("--config=vos --mode=evaluate", "Choose from: eval"),
        ("--config=vos --mode=export", "needs --output"),
        ("--config=vos --input=frames", "--input has no use"),
        ("--config=vos --wrokdir=x", "Did you mean: workdir"),
        ("--config=vos --workdir=other.safetensors", "other.safetensors"),
        ("--workdir=empty", "not a run folder"),
    ],
)
def test_bad_input_exits_2_before_anything_compiles(tmp_path, capsys, caplog, command, message):
    (tmp_path / "empty").mkdir()
    safetensors.numpy.save_file({"decoder.conv_out.bias": np.zeros(3, np.float32)}, "other.safetensors")
    with jax.log_compiles():
        assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert "Compiling" not in caplog.text
    assert not (tmp_path / "runs").exists()


def test_main_py_prints_one_line_and_no_traceback():
    result = subprocess.run([sys.executable, ROOT / "main.py", "--config=vos:teeny"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
