"""An output replaces only what the same kind of command wrote, and only once it is complete."""

import errno
import json
import shutil
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.errors import Failure, UsageError
from jaxtrain.storage.outputs import LEDGER, Output
from tests import toy
from tests.support import snapshot


@pytest.fixture(autouse=True)
def _keep_refused_results_with_the_test(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))


def predict(folder, files, **options):
    with Output("predict", folder, **options).staged() as staging:
        write(staging, files)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {path.as_posix(): content.decode() for path, content in snapshot(folder).items() if path.name != LEDGER}


NAMES = st.sets(st.sampled_from(["0.png", "1.png", "a/0.png", "a/b/1.png"]))


@given(results=st.lists(NAMES, min_size=1, max_size=4))
def test_a_repeated_command_leaves_its_own_result_and_the_users_files(tmp_path_factory, results):
    folder = write(tmp_path_factory.mktemp("out"), {"a/notes.txt": "mine"})
    for number, names in enumerate(results):
        predict(folder, files := dict.fromkeys([*names, "overlay.mp4"], str(number)))
    assert contents(folder) == files | {"a/notes.txt": "mine"}
    assert all(any(path.iterdir()) for path in folder.rglob("*") if path.is_dir())


def test_results_for_other_inputs_collect_in_one_folder(tmp_path):
    scans = write(tmp_path / "scans", {"a.nii": "", "b.nii": "", "c.nii": ""})
    predict(tmp_path / "out", {"a.nii": "1", "b.nii": "1"}, source=scans)
    for name in ("b.nii", "c.nii"):
        predict(tmp_path / "out", {name: "2"}, source=scans / name)
    assert contents(tmp_path / "out") == {"a.nii": "1", "b.nii": "2", "c.nii": "2"}


@pytest.mark.parametrize(("name", "reason"), [("0.png", "was edited"), ("1.png", "was edited"), ("2.png", "no result")])
def test_a_users_work_is_replaced_only_with_overwrite(tmp_path, name, reason):
    predict(tmp_path, {"0.png": "old", "1.png": "old"})
    before, new = snapshot(write(tmp_path, {name: "by hand"})), {"0.png": "new", "2.png": "new"}
    with pytest.raises(UsageError, match=f"{name} .*{reason}.*--overwrite"):
        predict(tmp_path, new)
    assert snapshot(tmp_path) == before
    predict(tmp_path, new, overwrite=True)
    assert contents(tmp_path) == new


def test_a_result_that_is_refused_at_the_end_is_kept_elsewhere(tmp_path):
    with pytest.raises(UsageError, match="The new result is in") as refusal:
        predict(write(tmp_path, {"0.png": "mine"}), {"0.png": "hours of work"})
    assert contents(type(tmp_path)(str(refusal.value).split()[-1].rstrip("."))) == {"0.png": "hours of work"}


@pytest.mark.parametrize("name", ["0.png", "1.png"])
def test_linked_data_is_neither_replaced_nor_added_to_even_with_overwrite(tmp_path, name):
    truth = write(tmp_path / "real", {"Annotations/v/0.png": "truth"})
    (tmp_path / "root").mkdir()
    (tmp_path / "root/Annotations").symlink_to(truth / "Annotations")
    with pytest.raises(UsageError, match="input"):
        predict(truth, {f"Annotations/v/{name}": "predicted"}, inputs=[tmp_path / "root"], overwrite=True)
    assert contents(truth) == {"Annotations/v/0.png": "truth"}


def test_an_earlier_result_that_is_read_is_an_input(tmp_path):
    predict(tmp_path, {"sharp/0.png": "old"})
    with pytest.raises(UsageError, match="is an input"):
        predict(tmp_path, {"sharp/0.png": "new"}, source=tmp_path / "sharp", overwrite=True)


def test_a_table_may_go_beside_the_images_again_and_again(tmp_path):
    write(tmp_path, {"cat.jpg": "photo"})
    for text in ("first", "second"):
        predict(tmp_path, {"predictions.csv": text}, source=tmp_path)
    assert contents(tmp_path) == {"cat.jpg": "photo", "predictions.csv": "second"}


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), Failure), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_what_was_there(tmp_path, error, raised):
    predict(tmp_path / "old", {"submission.zip": "whole"})
    before = sorted(tmp_path.rglob("*")), snapshot(tmp_path)
    for folder in ("old", "new/inner"):
        with pytest.raises(raised), Output("predict", tmp_path / folder).staged() as staging:
            write(staging, {"submission.zip": "a part"})
            raise error
    assert (sorted(tmp_path.rglob("*")), snapshot(tmp_path)) == before


def test_what_a_killed_command_left_is_cleared_but_not_a_running_commands_files(tmp_path):
    write(tmp_path, {".jaxtrain-unfinished-killed/files/0.png": "a part"})
    with Output("eval", tmp_path / "a.json").staged() as first:
        first.write_text("a")
        with Output("eval", tmp_path / "b.json").staged() as second:
            second.write_text("b")
    assert contents(tmp_path) == {"a.json": "a", "b.json": "b"}


def test_a_ledger_cannot_reach_outside_its_folder(tmp_path):
    predict(tmp_path / "out", {"0.png": "old", "a.png": "precious"})
    ledger = tmp_path / "out" / LEDGER
    ledger.write_text(ledger.read_text().replace("a.png", "../precious.png"))
    predict(write(tmp_path, {"precious.png": "precious"}) / "out", {"0.png": "new"}, overwrite=True)
    assert (tmp_path / "precious.png").read_text() == "precious"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    jaxtrain.train(toy.config(stop_at=1), folder / "run")
    assert main(["--mode=export", f"--workdir={folder}/run", f"--output={folder}/model.safetensors"]) == 0
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        "--mode=eval --output=run/config.json --overwrite",
        "--mode=eval --output=model.safetensors",
        "--mode=export --weights=model.safetensors --output=model.safetensors --config.export.tensors=o* --overwrite",
    ],
)
def test_no_command_replaces_a_run_or_a_model(trained, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(folder := shutil.copytree(trained, tmp_path / "copy"))
    assert main(["--workdir=run", *flags.split()]) == 2
    assert snapshot(folder) == snapshot(trained)


def test_scores_and_exports_may_be_written_into_the_run_folder_again(trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    for flag in ("--ema", "--noema"):
        for mode, name in (("eval", "scores.json"), ("export", "model.safetensors")):
            assert main([f"--mode={mode}", f"--workdir={run}", f"--output={run / name}", flag]) == 0
    assert "not averaged" in json.loads((run / "scores.json").read_text())["weights"]


def test_overwriting_leaves_no_frames_of_another_sequence_among_the_result(tmp_path):
    before = snapshot(write(tmp_path, {"0.png": "old", "1.png": "old"}))
    with pytest.raises(UsageError, match=r"1\.png would be left among"):
        predict(tmp_path, {"0.png": "new"}, overwrite=True)
    assert snapshot(tmp_path) == before
