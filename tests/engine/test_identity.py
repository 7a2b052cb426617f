"""A run knows its first weights, its data and its mirror, and keeps its best and its finished models."""

import json
import re
import shutil

import pytest

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.storage.fingerprint import fingerprint
from tests import toy
from tests.support import assert_same_bits, read_rows, snapshot

TOY = f"--config={toy.__file__}"


@pytest.fixture(autouse=True)
def _work_in_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data(folder, text):
    (folder / "inner").mkdir(parents=True, exist_ok=True)
    (folder / "inner/0.txt").write_text(text)
    return folder


def errors_in_turn(monkeypatch, *errors):
    remaining = iter(errors)
    monkeypatch.setattr(toy, "evaluate", lambda variables: jaxtrain.Evaluation({"error": next(remaining)}))


def test_a_run_killed_before_its_first_checkpoint_starts_from_its_weights_again(whole, tmp_path, capsys):
    shutil.copytree(whole[0], "first")
    expected = jaxtrain.train(toy.config(stop_at=2), "run", "first")
    shutil.rmtree("run/checkpoints")
    assert main(["--workdir=run"]) == 0
    assert_same_bits(jaxtrain.train(toy.config(stop_at=2), "run"), expected)
    shutil.rmtree("run/checkpoints")
    shutil.rmtree("first")
    assert main(["--workdir=run"]) == 2
    assert "weights that it started from are no longer in" in capsys.readouterr().err


def test_a_resume_takes_its_own_first_weights_from_anywhere_and_no_others(whole, capsys):
    shutil.copytree(whole[0], "first")
    jaxtrain.train(toy.config(stop_at=1), "run", "first")
    assert main(["--mode=export", "--workdir=first", "--output=moved.safetensors"]) == 0
    assert main(["--workdir=run", "--weights=moved.safetensors"]) == 0
    assert main(["--workdir=run", "--weights=first", "--noema"]) == 2
    assert "started from other weights" in capsys.readouterr().err
    shutil.rmtree("first")
    assert main(["--workdir=run", "--weights=first", "--config.stop_at=2"]) == 0


@pytest.mark.parametrize(
    ("flag", "message"), [("--weights={}", "without --weights"), ("--config.leave_out=out.*", "leave_out is")]
)
def test_a_starting_point_cannot_be_added_to_a_run(whole, capsys, flag, message):
    jaxtrain.train(toy.config(stop_at=1), "run")
    assert main([TOY, "--workdir=run", flag.format(whole[0])]) == 2
    assert message in capsys.readouterr().err


def test_other_data_of_the_same_name_and_size_does_not_pass_as_finished(tmp_path, capsys):
    cats, dogs = (f"--config.data.root={data(tmp_path / name / 'data', name)}" for name in ("cats", "dogs"))
    assert main([TOY, cats]) == 0
    assert main([TOY, dogs]) == 2
    assert "holds other data. For a new run, choose another --workdir" in capsys.readouterr().err


def test_a_relative_root_keeps_its_meaning_and_may_move(tmp_path, monkeypatch):
    data(tmp_path / "first/data", "mine")
    data(tmp_path / "second/data", "other")
    monkeypatch.chdir("first")
    jaxtrain.train(toy.config(stop_at=1, data__root="data"), "../run")
    monkeypatch.chdir("../second")
    assert main([TOY, "--workdir=../run", "--config.data.root=data"]) == 2
    assert main(["--workdir=../run", "--config.stop_at=2"]) == 0
    assert json.loads((tmp_path / "run/config.json").read_text())["config"]["data"]["root"] == f"{tmp_path}/first/data"
    shutil.move("../first/data", "moved")
    assert main(["--workdir=../run", "--config.stop_at=3", "--config.data.root=moved"]) == 0


def test_data_changed_on_purpose_goes_on_with_the_flag_that_the_message_gives(tmp_path, capsys):
    jaxtrain.train(toy.config(stop_at=1, data__root=str(data(tmp_path / "data", "old"))), "run")
    data(tmp_path / "data", "new")
    assert main(["--workdir=run", "--config.stop_at=2"]) == 2
    flag = re.search(r"--config.data.fingerprint=\w+", capsys.readouterr().err)[0]
    assert main(["--workdir=run", "--config.stop_at=2", flag]) == 0
    assert main(["--workdir=run", "--config.stop_at=3"]) == 0
    data(tmp_path / "data", "newer")
    assert main(["--workdir=run", "--config.stop_at=4", flag]) == 2


def test_runs_results_and_litter_inside_the_data_do_not_change_it(tmp_path):
    before = fingerprint(str(data(tmp_path, "mine")))
    jaxtrain.train(toy.config(stop_at=1, data__root="."), "runs/a")
    assert main(["--mode=eval", "--workdir=runs/a", "--output=scores.json"]) == 0
    for name in (".DS_Store", "inner/Thumbs.db", "README.md", "slurm-1.out"):
        (tmp_path / name).write_text("litter")
    (tmp_path / "inner/circle").symlink_to(tmp_path)
    assert fingerprint(".") == before


@pytest.mark.parametrize("flag", ["--config.checkpoint.mirror=mine", "--workdir=mine"])
def test_a_users_folder_becomes_neither_mirror_nor_run(tmp_path, flag):
    (data(tmp_path / "mine", "mine") / "report.html").write_text("mine")
    before = snapshot(tmp_path)
    assert main([TOY, flag]) == 2
    assert snapshot(tmp_path) == before


def test_a_mirror_has_one_owner(tmp_path, capsys):
    mirrored = [TOY, "--config.checkpoint.mirror=drive"]
    assert main([*mirrored, "--workdir=run", "--config.stop_at=10"]) == 0
    before = snapshot(tmp_path / "drive")
    shutil.copytree("run", "copy")
    assert main([TOY, "--workdir=rival", "--config.stop_at=1"]) == 0
    for flags in (["--workdir=new"], ["--workdir=copy"], ["--workdir=rival", "--overwrite"]):
        assert main([*mirrored, *flags]) == 2
        assert "belongs to" in capsys.readouterr().err
    assert snapshot(tmp_path / "drive") == before

    shutil.move("run", "moved")
    assert main([*mirrored, "--workdir=moved", "--config.stop_at=11"]) == 0
    assert main([*mirrored, "--workdir=new", "--config.stop_at=12", "--overwrite"]) == 0
    assert [row["step"] for row in read_rows(tmp_path / "new")] == [4, 8, 10, 11, 12]
    assert main([*mirrored, "--workdir=moved"]) == 2


def test_a_finished_model_and_the_promised_multiples_outlive_a_longer_run():
    settings = {"eval_every": -1, "checkpoint__keep": 1, "checkpoint__mirror": "drive"}
    jaxtrain.train(toy.config(checkpoint__keep_every=12, **settings), "run")
    for stop_at in (26, 0):
        jaxtrain.train(toy.config(steps=32, stop_at=stop_at, **settings), "run")
    assert jaxtrain.saved_checkpoints("run") == jaxtrain.saved_checkpoints("drive") == [12, 20, 32]


def test_scores_on_another_split_start_a_new_ranking_and_the_old_best_stays(tmp_path, monkeypatch):
    errors_in_turn(monkeypatch, 1.0, 2.0, 7.0, 6.0, 8.0)
    settings = {"eval_every": 4, "checkpoint__keep": 1, "early_stop__patience": 2}
    jaxtrain.train(toy.config(stop_at=8, **settings), "run")
    for stop_at in (12, 0):
        jaxtrain.train(toy.config(stop_at=stop_at, data__split="train", **settings), "run")
    assert jaxtrain.saved_checkpoints("run") == [4, 16, 20]
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["best"], summary["on_training_data"]) == ({"value": 6.0, "step": 16}, True)
    page = (tmp_path / "run/report.html").read_text()
    assert "Scores up to step 8" in page
    assert "error on training data" in page


def test_a_tables_fingerprint_covers_the_files_beside_it(tmp_path):
    (data(tmp_path, "old") / "train.csv").write_text("inner/0.txt,cat")
    before = fingerprint("train.csv")
    data(tmp_path, "new")
    assert fingerprint("train.csv") != before
