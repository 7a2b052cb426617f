"""Rotation, damage, failed saves, locks and formats."""

import json
import resource
import shutil
import signal

import pytest
import safetensors.numpy

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.errors import Failure
from jaxtrain.storage import checkpoint_manager
from jaxtrain.storage.checkpoint import read_checkpoint
from jaxtrain.storage.checkpoint_manager import saved_steps
from tests import toy
from tests.support import assert_same_bits, learned, read_rows


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stopped")
    jaxtrain.train(toy.config(stop_at=15, eval_every=-1), workdir)
    return workdir


@pytest.fixture
def run(stopped, tmp_path):
    """A run with checkpoints at steps 10 and 15."""
    return shutil.copytree(stopped, tmp_path / "run")


def flip_a_bit(checkpoint):
    file = max(checkpoint.glob("state/**/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def test_every_kth_checkpoint_stays_across_resumes(tmp_path):
    for stop_at in (9, 0):
        jaxtrain.train(
            toy.config(checkpoint__keep=1, checkpoint__keep_every=6, eval_every=-1, stop_at=stop_at), tmp_path
        )
    assert saved_steps(tmp_path / "checkpoints") == [6, 12, 18, 20]


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda checkpoint: (checkpoint / "progress/metadata").write_text("{"),
        lambda checkpoint: (checkpoint / "manifest.json").unlink(),
        lambda checkpoint: shutil.rmtree(checkpoint / "state"),
    ],
)
def test_a_damaged_checkpoint_is_moved_aside_for_the_one_before(whole, run, caplog, damage):
    damage(run / "checkpoints/15")
    assert_same_bits(jaxtrain.train(toy.config(), run), whole[1])
    assert learned(read_rows(run)) == learned(read_rows(whole[0]))
    assert (run / "checkpoints/15.damaged/progress").is_dir()
    assert "15 is damaged" in caplog.text


def test_with_no_sound_checkpoint_a_run_never_starts_over(run, capsys):
    for step in ("10", "15"):
        flip_a_bit(run / "checkpoints" / step)
    rows = read_rows(run)
    for _ in range(2):
        assert main([f"--workdir={run}", "--config.stop_at=0"]) == 2
        assert "No checkpoint is sound" in capsys.readouterr().err
    assert main(["--mode=eval", f"--workdir={run}"]) == 2
    assert "15 is damaged" in capsys.readouterr().err
    assert (saved_steps(run / "checkpoints"), read_rows(run)) == ([10, 15], rows)


def test_a_full_disk_costs_no_checkpoint_and_no_row(whole, run, caplog):
    """The system refuses to let any file grow past 100 bytes, first for a while and then until the end."""
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillDisk(jaxtrain.Hook):
        def __init__(self, steps):
            self.steps = steps

        def after_step(self, run):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, unlimited[1]) if run.step in self.steps else unlimited)

    previous = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(Failure, match="Could not save step 20"):
            jaxtrain.train(toy.config(eval_every=-1), run, hooks=[FillDisk(range(16, 21))])
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        assert [read_checkpoint(path).step for path in sorted((run / "checkpoints").iterdir())] == [10, 15]
        state = jaxtrain.train(toy.config(), run, hooks=[FillDisk([16])])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        signal.signal(signal.SIGXFSZ, previous)
    assert_same_bits(state, whole[1])
    assert [row["step"] for row in read_rows(run)] == [4, 8, 12, 15, 16, 20]
    assert "Could not write the report of step 16" in caplog.text


def test_training_goes_on_after_a_failed_save_and_keeps_the_best_that_it_has(tmp_path, monkeypatch, caplog):
    write, errors = checkpoint_manager.write_checkpoint, iter([2.0, 1.0, 3.0, 3.0])
    monkeypatch.setattr(toy, "evaluate", lambda variables: jaxtrain.Evaluation({"error": next(errors)}))
    monkeypatch.setattr(
        checkpoint_manager, "write_checkpoint", lambda path, *rest: 1 / (path.name != "10") and write(path, *rest)
    )
    jaxtrain.train(toy.config(eval_every=5, checkpoint__keep=1), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [5, 20]
    assert "Could not save step 10" in caplog.text


def test_a_second_trainer_is_refused(tmp_path, capsys):
    class Intrude(jaxtrain.Hook):
        def after_step(self, run):
            assert main([f"--workdir={tmp_path}"]) == 2

    jaxtrain.train(toy.config(stop_at=1), tmp_path, hooks=[Intrude()])
    assert "Another trainer is running" in capsys.readouterr().err
    assert main([f"--workdir={tmp_path}", "--config.stop_at=2"]) == 0


def test_a_larger_steps_is_taken_with_a_warning(run, caplog):
    assert main([f"--workdir={run}", "--config.steps=22", "--config.stop_at=0"]) == 0
    assert "rescales schedules" in caplog.text
    assert read_rows(run)[-1]["step"] == 22


@pytest.mark.parametrize("file", ["config.json", "checkpoints/15/manifest.json", "model.safetensors"])
def test_a_newer_format_is_refused(run, capsys, file):
    flags = [f"--config={toy.__file__}", f"--workdir={run}"]
    if file.endswith(".json"):
        (run / file).write_text(json.dumps(json.loads((run / file).read_text()) | {"format_version": 99}))
    else:
        safetensors.numpy.save_file({}, run / file, {"producer": "jaxtrain", "format_version": "99"})
        flags += ["--mode=eval", f"--weights={run / file}"]
    assert main(flags) == 2
    assert "has format 99" in capsys.readouterr().err
    assert saved_steps(run / "checkpoints") == [10, 15]


def test_the_k_best_and_the_latest_stay_across_resumes(tmp_path, monkeypatch):
    errors = iter([5.0, 1.0, 4.0, 3.0, float("nan"), 2.0, 6.0, 7.0, 8.0, 9.0])
    monkeypatch.setattr(toy, "evaluate", lambda variables: jaxtrain.Evaluation({"error": next(errors)}))
    for stop_at in (8, 0):
        jaxtrain.train(toy.config(checkpoint__keep=1, checkpoint__keep_best=3, eval_every=2, stop_at=stop_at), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [4, 8, 12, 20]
    assert [x["step"] for x in json.loads((tmp_path / "summary.json").read_text())["ranking"]] == [4, 12, 8]
