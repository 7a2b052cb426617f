import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.data.video_files import VideoFile
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.nn.classifier import Classifier
from jaxtrain.recipes.stabilise import predict
from jaxtrain.recipes.stabilise.data import training_source
from jaxtrain.recipes.stabilise.layouts import read_matches
from jaxtrain.recipes.stabilise.pretrained import pretrained_variables
from jaxtrain.recipes.stabilise.spline import to_pixels
from jaxtrain.storage.checkpoint import read_checkpoint
from jaxtrain.weights.files import to_safetensors
from jaxtrain.weights.torch_layout import from_torch, to_torch
from tests.support import named_noise, read_rows, real_data
from tests.videos import RATE, pan, save_frames, save_video

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stabilise")]
SIZE, SHIFT = (64, 96), 3


def save_pair(root, name, count, trees=("stable", "unstable")):
    """The shaky camera points further right."""
    frames = pan(count + SHIFT, SIZE)
    save_frames(root / trees[0] / name, frames[:count])
    save_frames(root / trees[1] / name, frames[SHIFT:])


def source(root):
    return training_source(jaxtrain.load_config("stabilise", {"data.root": str(root), "data.size": list(SIZE)}))


def test_matches_and_flow_are_found_where_they_are_missing(tmp_path, caplog):
    save_pair(tmp_path / "train", "long", 35)
    save_pair(tmp_path / "train", "short", 33)
    samples = source(tmp_path)
    sample = samples.example(0, np.random.default_rng(0))
    assert len(samples) == 2
    assert "passed over: train/short (33)" in caplog.text
    matches = to_pixels(sample["matches"][sample["matched"]].reshape(-1, 2, 2), SIZE)
    assert len(matches) > 20
    np.testing.assert_allclose(matches[:, 1] - matches[:, 0], [[SHIFT, 0]] * len(matches), atol=0.1)
    np.testing.assert_allclose(np.median(sample["flow"], (0, 1)), [-1, 0], atol=0.1)


def test_the_originals_four_trees(tmp_path):
    save_pair(tmp_path, "a", 34, ("stab_similarity_frames_origin", "unstab_similarity_frames_origin"))
    flow, matches = tmp_path / "optical_flow_s_stabNet/a/033.npy", tmp_path / "surf_stabNet_upgrade/a/033.txt"
    for file in (flow, matches):
        file.parent.mkdir(parents=True)
    np.save(flow, np.full((8, 8, 2), 0.25))
    matches.write_text("1 1 96 64\n")
    matches.with_stem("032").write_text("")
    sample = source(tmp_path).example(0, np.random.default_rng(0))
    assert (sample["flow"] == [24, 16]).all()
    assert (sample["matched"].sum(1).tolist(), sample["matches"][1, 0].tolist()) == ([0, 1], [-1, -1, 1, 1])

    np.save(flow, np.full((8, 8, 2), 7.0))
    with pytest.raises(jaxtrain.UsageError, match="must be a share of the width"):
        source(tmp_path).example(0, np.random.default_rng(0))
    (tmp_path / "stab_similarity_frames_origin/a/005.png").unlink()
    with pytest.raises(jaxtrain.UsageError, match=r"a/005.png has no frame of that name"):
        source(tmp_path)


@pytest.mark.parametrize(
    "text", ["1 2 3.5 4", "\ufeff1\t2\t3.5\t4\r\n\r\n", "1, 2, 3.5, 4\n", "  1e0  2  3.5e+00 4 \n"]
)
def test_matches_as_programs_save_them(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read_matches(tmp_path / "a.txt", SIZE).tolist() == [[0, 1, 2.5, 3]]


@pytest.mark.parametrize("text", ["1 2 3", "1,5 2 3 4", "1,5 2,5", "x y u v", "1 2 3 400", "1 2 3 nan"])
def test_other_matches_name_their_line(tmp_path, text):
    (tmp_path / "a.txt").write_text(f"1 2 3 4\n{text}")
    with pytest.raises(jaxtrain.UsageError, match=r"a.txt, line 2"):
        read_matches(tmp_path / "a.txt", SIZE)


def test_the_history_is_the_networks_own_outputs(monkeypatch):
    """A stand-in moves every frame by half a pixel, and notes one pixel of each frame that it sees."""
    seen = []

    def predict_offsets(model, variables, frames):
        jax.debug.callback(seen.append, frames[0, :, 0, -1, 0])
        return np.full((1, 25, 2), [1 / 15, 0])  # Half of the last column then comes from outside.

    monkeypatch.setattr(predict, "predict_offsets", predict_offsets)
    frames = [np.full((12, 16, 3), 100 + 2 * time, np.uint8) for time in range(40)]
    stabiliser = predict.Stabiliser(predict.InferenceSettings.from_config(jaxtrain.load_config("stabilise:smoke")))
    assert len(list(stabiliser({}, frames))) == 40
    expected = [[100] * 7, [50] * 6 + [102], [*(50 + 39 - np.array([32, 16, 8, 4, 2, 1])), 178]]
    np.testing.assert_allclose([seen[0], seen[1], seen[39]], expected, atol=0.01)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    path = tmp_path_factory.mktemp("stabilise") / "resnet8.safetensors"
    shapes = jax.eval_shape(Classifier("resnet8", 3).init, jax.random.key(0), np.zeros((1, 8, 8, 3)))
    path.write_bytes(to_safetensors(named_noise(shapes), {}))
    return path


def test_all_of_the_backbone_but_its_first_layer_is_pretrained(backbone):
    config = jaxtrain.load_config("stabilise:smoke", {"model.pretrained": str(backbone)})
    loaded = to_torch(pretrained_variables(config, variable_shapes(unresolved_task(config))))
    left = safetensors.numpy.load_file(backbone).keys() - {name.removeprefix("backbone.") for name in loaded}
    assert left == {"conv1.weight", "fc.weight", "fc.bias"}


@pytest.fixture(scope="module")
def run(backbone):
    """The main stage with every term, a flow network and adaptive weights, after the first stage."""
    folder, flow = backbone.parent, jaxtrain.load_config("flow:smoke")
    shapes = variable_shapes(unresolved_task(flow))
    (folder / "flow.safetensors").write_bytes(to_safetensors(to_torch(from_torch(shapes, named_noise(shapes), "")), {}))
    save_pair(folder / "data/train", "a", 36)
    save_pair(folder / "data/test", "b", 4)
    common = {"data.root": f"{folder}/data", "data.size": [32, 48], "steps": 3, "log_every": 1, "steps_per_epoch": 9.0}
    jaxtrain.train(jaxtrain.load_config("stabilise:smoke,pretrain", common | {"picture_every": -1}), folder / "first")
    settings = {"loss.weights.cor": 1.0, "loss.weights.identity": 1.0, "weighting.name": "threshold"}
    settings |= {"loss.encoder.name": "resnet8", "loss.encoder.pretrained": str(backbone)}
    settings |= {"weighting.threshold.limit": [0.0], "weighting.threshold.high": [2.0]}
    settings |= {"flow.weights": f"{folder}/flow.safetensors"} | {f"flow.model.{k}": x for k, x in flow.model.items()}
    jaxtrain.train(jaxtrain.load_config("stabilise:smoke", common | settings), folder / "main", folder / "first")
    return folder / "main"


def test_the_main_stage_weighs_six_terms_and_leaves_its_encoder_alone(run, backbone):
    assert {"train/loss_identity_image", "train/loss_identity_param"} < read_rows(run.with_name("first"))[0].keys()
    last, terms = read_rows(run)[-1], ("image", "identity", "temporal", "surf", "distortion", "cor")
    assert all(last[f"train/loss_{name}"] > 0 for name in terms)
    assert last["train/loss"] == pytest.approx(1.21 * sum(last[f"train/loss_{name}"] for name in terms), rel=1e-4)
    assert last["eval/input_match_error"] > 0
    saved = read_checkpoint(run / "checkpoints/3").arrays["variables.fixed.encoder.constants.bn1.mean"]
    np.testing.assert_array_equal(saved, safetensors.numpy.load_file(backbone)["bn1.running_mean"])


def test_a_video_keeps_its_size_rate_and_length(run, tmp_path):
    video = save_video(tmp_path / "in.mp4", pan(3, (19, 37)))
    assert main(["--mode=predict", f"--workdir={run}", f"--input={video}", f"--output={tmp_path}"]) == 0
    steady, both = VideoFile(tmp_path / "steady.mp4"), VideoFile(tmp_path / "side_by_side.mp4")
    assert (steady.playback.rate, np.shape(list(steady)), np.shape(list(both))) == (
        RATE,
        (3, 19, 37, 3),
        (3, 20, 74, 3),
    )


def test_real_shaky_footage_scored_against_itself(tmp_path, capsys):
    flags = ["--config=stabilise", f"--config.data.root={real_data('nus-shaky')}"]
    input_flag = f"--input={real_data('nus-shaky')}/unstable"
    assert main(["--mode=score", *flags, input_flag, f"--output={tmp_path}/scores.json"]) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["jitter"] == scores["baseline"] > 0.5
    assert main([*flags, f"--workdir={tmp_path}/run"]) == 2
    assert "no stable ones" in capsys.readouterr().err
