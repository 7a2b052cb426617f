import json
import tracemalloc
from collections import deque
from functools import partial

import jax
import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.data.images import read_frame
from jaxtrain.data.video_files import VideoFile
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.recipes.deblur.data import RecurrentClips
from jaxtrain.recipes.deblur.losses import CRITERIA, frame_loss
from jaxtrain.recipes.deblur.model import ModelSettings, to_uint8
from jaxtrain.recipes.deblur.pixel_volume import to_grey
from jaxtrain.recipes.deblur.predict import Restorer
from jaxtrain.weights.files import to_safetensors
from jaxtrain.weights.torch_layout import to_torch
from tests.support import real_data, tame_noise
from tests.videos import RATE, pan, save_blur_pair, save_frames, save_video

pytestmark = pytest.mark.xdist_group("deblur")
ODD = (19, 37)
CONFIG = jaxtrain.load_config("deblur:smoke")
MODEL = ModelSettings.from_config(CONFIG)
RESTORER = Restorer(MODEL)


@pytest.fixture(scope="module")
def variables():
    return tame_noise(variable_shapes(unresolved_task(CONFIG)))


@pytest.fixture(scope="module")
def model(variables, tmp_path_factory):
    path = tmp_path_factory.mktemp("deblur") / "model.safetensors"
    path.write_bytes(to_safetensors(to_torch(variables), {}))
    return ["--config=deblur:smoke", f"--weights={path}"]


def test_training_carries_what_prediction_does(variables):
    clip = RecurrentClips(CONFIG.data).example(0, np.random.default_rng(0))
    np.testing.assert_array_equal(clip["blurry"][1:, :2], clip["blurry"][:-1, 1:])
    clip["blurry"][0, 0] = clip["blurry"][0, 1]  # As at a video's start.
    loss_of = partial(frame_loss, MODEL, CRITERIA["mse"], variables)
    step = jax.jit(lambda batch, carry: loss_of(batch, jaxtrain.Context(0, 0, 0, carry=carry)))
    carry = {"grey": np.zeros((1, 16, 16), np.float32), "stamp": np.zeros(1, np.int32)}
    carried = []
    for time, predicted in zip(range(3), RESTORER(variables, clip["blurry"][:, 1]), strict=False):
        loss = step({name: x[time, None] for name, x in clip.items()}, carry)
        carry = loss.carry
        carried.append(loss.metrics["carried"])
        unclipped = ((predicted > 0) & (predicted < 255)).all(-1)
        np.testing.assert_allclose(to_grey(predicted)[unclipped], to_uint8(carry["grey"][0])[unclipped], atol=1.1)
    assert carried == [0, 1, 1]
    assert step({name: x[1, None] for name, x in clip.items()}, carry).metrics["carried"] == 0


@pytest.mark.parametrize("count", [1, 5])
def test_a_video_keeps_its_size_rate_and_length(model, tmp_path, count):
    video = save_video(tmp_path / "in.mp4", pan(count, ODD))
    assert main(["--mode=predict", *model, f"--input={video}", f"--output={tmp_path}"]) == 0
    written = VideoFile(tmp_path / "sharp.mp4")
    assert (written.playback.rate, np.shape(list(written))) == (RATE, (count, *ODD, 3))
    assert main(["--mode=predict", *model, f"--input={tmp_path}/sharp.mp4", f"--output={tmp_path}"]) == 2


def test_prediction_holds_only_a_few_frames(variables):
    def peak(count):
        tracemalloc.start()
        deque(RESTORER(variables, (np.zeros((16, 16, 3), np.uint8) for _ in range(count))), maxlen=0)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    peak(2)
    assert peak(1000) < peak(100) + 100 * 16 * 16 * 3


def test_eval_agrees_with_scoring_what_predict_wrote(model, tmp_path):
    for name, count in (("a", 1), ("b", 3)):
        save_blur_pair(tmp_path / "data/test" / name, count, ("blur", "sharp"), ODD)
    flags = [*model, f"--config.data.root={tmp_path}/data"]
    video = tmp_path / "data/test/b"
    assert main(["--mode=predict", *model, f"--input={video}/blur", f"--output={video}"]) == 2  # Its truth is `sharp`.
    assert main(["--mode=eval", *flags, f"--output={tmp_path}/eval.json"]) == 0
    assert main(["--mode=predict", *flags, f"--output={tmp_path}/out"]) == 0
    assert main(["--mode=score", flags[0], flags[2], f"--input={tmp_path}/out", f"--output={tmp_path}/score.json"]) == 0
    evaluated, scored = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("eval", "score"))
    assert evaluated["psnr"] == scored["psnr"] != scored["input_psnr"]


def test_gopro_is_scored_as_scikit_image_does(tmp_path):
    root, expected = real_data("gopro"), []
    for video in (root / "test").iterdir():
        blurry, sharp = (read_frame(video / kind / "000001.png") for kind in ("blur", "sharp"))
        folder = save_frames(tmp_path / "test" / video.name, [blurry])
        (folder / "000.png").rename(folder / "000001.png")
        expected.append(peak_signal_noise_ratio(sharp, blurry))
    flags = ["--mode=score", "--config=deblur", f"--config.data.root={root}", f"--input={tmp_path}"]
    assert main([*flags, f"--output={tmp_path}/scores.json"]) == 0
    assert json.loads((tmp_path / "scores.json").read_text())["psnr"] == pytest.approx(np.mean(expected), abs=0.01)
