import json

import numpy as np
import pytest

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.data.flow_files import read_flo, write_flo
from jaxtrain.engine.build import unresolved_task
from jaxtrain.storage.checkpoint import read_checkpoint
from tests.support import read_rows, real_data
from tests.videos import pan, save_blur_pair, save_frames, save_video

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flow:smoke")]
PLAIN = ["--config.precision=fp32", "--config.log_every=1"]


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """On paired videos, with a teacher that learned from their sharp frames."""
    folder = tmp_path_factory.mktemp("flow")
    for split in ("train", "test"):
        save_blur_pair(folder / f"data/{split}_DVD/a", 3)
    flags = ["--config=flow:smoke,image", f"--config.data.root={folder}/data", "--config.picture_every=-1"]
    assert main([*flags, *PLAIN, "--config.steps=4", f"--workdir={folder}/run"]) == 0
    return folder / "run"


def test_the_student_starts_as_its_teacher_which_stays_as_it_is(student):
    first, *_, last = read_rows(student)
    assert first["train/mask_ss"] == pytest.approx(0, abs=1e-9)
    assert last["train/mask_ss"] > 1e-9
    assert {"train/photo_bs", "eval/psnr_sb", "eval/psnr_teacher_bb", "eval/psnr_zero"} < last.keys()
    saved, teacher = (
        read_checkpoint(student / "checkpoints/4").arrays,
        read_checkpoint(student / "teacher/checkpoints/30"),
    )
    for name, x in teacher.variables(averaged=False).items():
        np.testing.assert_array_equal(saved[f"variables.frozen.teacher.{name}"], x)
    assert not [name for name in saved if name.startswith("objectives") and "teacher" in name]


def test_either_stage_takes_eithers_weights(student, tmp_path):
    frames = save_frames(tmp_path / "frames", pan(3, (19, 37)))
    for name, stage, weights in (
        ("a", "teacher", student),
        ("b", "image", student),
        ("c", "image", student / "teacher"),
    ):
        flags = [f"--config=flow:smoke,{stage}", f"--weights={weights}", f"--input={frames}"]
        assert main(["--mode=predict", *flags, f"--output={tmp_path / name}"]) == 0
    assert sorted(path.name for path in (tmp_path / "a").glob("0*")) == ["000.flo", "000.png", "001.flo", "001.png"]
    a, b, c = (read_flo(tmp_path / name / "001.flo") for name in "abc")
    assert a.shape == (19, 37, 2)
    assert (a == b).all() and (a != c).any()


def test_predict_refuses_one_frame_and_its_own_input_folder(student, tmp_path, capsys):
    command = ["--mode=predict", f"--workdir={student}"]
    assert main([*command, f"--input={save_video(tmp_path / 'a.mp4', pan(1))}", f"--output={tmp_path}"]) == 2
    assert "flow needs two" in capsys.readouterr().err
    assert main([*command, f"--input={save_frames(tmp_path / 'b', pan(2))}", f"--output={tmp_path}/b"]) == 2
    assert "would be overwritten" in capsys.readouterr().err


def test_middlebury_scores_its_own_truth_as_zero(tmp_path):
    root = real_data("middlebury")
    for name in ("RubberWhale", "Hydrangea"):
        write_flo(tmp_path / f"{name}.flo", np.nan_to_num(read_flo(root / f"other-gt-flow/{name}/flow10.flo")))
    flags = ["--mode=score", "--config=flow:teacher", f"--config.data.root={root}", f"--input={tmp_path}"]
    assert main([*flags, f"--output={tmp_path}/scores.json"]) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["epe_ss"], scores["baseline"]) == (0, pytest.approx(2.49, abs=0.01))
    assert scores["psnr_ss"] > scores["psnr_zero"] + 3


@pytest.mark.parametrize(("config", "network"), [("flow:small", "teacher"), ("deblur:published", "flow")])
def test_a_missing_frozen_network_gives_its_command(tmp_path, capsys, config, network):
    assert main([f"--config={config}", "--config.epochs=0", "--config.eval_epochs=0", f"--workdir={tmp_path}/run"]) == 2
    message = capsys.readouterr().err
    assert f"--config={jaxtrain.load_config(config)[network].config} " in message
    assert f"--config.{network}.weights=runs/{network}" in message
    assert not (tmp_path / "run").exists()


def test_an_unknown_loss_is_refused():
    with pytest.raises(jaxtrain.UsageError, match=r"Unknown loss.name 'imag'. Choose from: image"):
        unresolved_task(jaxtrain.load_config("flow", {"loss.name": "imag"}))
