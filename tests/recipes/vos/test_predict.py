"""`predict` on a clip: both directions, every output format, and clicks for a family that takes only masks."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from jaxtrain.cli import main
from jaxtrain.data.images import read_frame
from jaxtrain.data.video_files import VideoFile
from tests.recipes.vos import colours
from tests.recipes.vos.colours import SETTINGS, truth, write_clip


@pytest.fixture(autouse=True)
def _work_beside_a_clip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(Path("frames"))
    write_clip(Path("clip.mp4"))


def predict(*flags, source="frames", output="out"):
    assert main(["--mode=predict", *SETTINGS, f"--input={source}", f"--output={output}", *flags]) == 0
    return [np.asarray(Image.open(file)) for file in sorted(Path(output).glob("*.png"))]


@pytest.mark.parametrize("source", ["frames", "clip.mp4"])
def test_prompts_in_the_middle_are_tracked_both_ways(source):
    masks = predict("--point=12,6,frame=2", "--point=46,24,id=2,frame=4", source=source)
    np.testing.assert_array_equal(masks, [truth(time) for time in range(6)])
    assert len(list(VideoFile(Path("out/overlay.mp4")))) == 6


def test_tracking_backwards_can_be_switched_off():
    masks = predict("--point=12,6,frame=2", "--config.predict.backward=false")
    np.testing.assert_array_equal(masks, [(truth(time) == 1) & (time >= 2) for time in range(6)])


def test_the_prompts_are_drawn_on_their_frames():
    predict("--point=52,20,frame=1", "--point=30,26,negative,frame=1")
    assert [file.name for file in Path("out/prompts").iterdir()] == ["00001.jpg"]
    picture = read_frame(Path("out/prompts/00001.jpg"))
    assert (picture[20, 52].argmax(), picture[26, 30].argmax()) == (1, 0)


def test_coco_output_is_read_by_pycocotools_and_as_prompts():
    predict("--point=2,6", "--point=52,24,id=2", "--config.predict.formats=coco")
    assert not list(Path("out").glob("*.png"))
    coco = COCO("out/annotations.json")
    assert len(coco.anns) == 12
    for entry in coco.anns.values():
        time = int(Path(coco.imgs[entry["image_id"]]["file_name"]).stem)
        np.testing.assert_array_equal(coco.annToMask(entry), truth(time) == entry["track_id"])
        assert entry["bbox"] == [[4 * time, 2, 10, 10], [50 - 2 * time, 18, 10, 12]][entry["track_id"] - 1]
    np.testing.assert_array_equal(predict("--prompts=out/annotations.json", output="again"), list(map(truth, range(6))))


def test_cutouts_are_transparent_outside_their_object():
    predict("--point=2,6", "--point=52,24,id=2", "--config.predict.formats=cutouts")
    for label, colour in enumerate(colours.COLOURS[1:], 1):
        cutouts = [np.asarray(Image.open(file)) for file in sorted(Path(f"out/cutouts/{label}").iterdir())]
        np.testing.assert_array_equal(
            cutouts, [(truth(time) == label)[..., None] * (*colour, 255) for time in range(6)]
        )


def test_a_family_that_takes_no_clicks_gets_its_mask_from_the_prompter():
    Path("prompter.py").write_text(
        "import jaxtrain\n"
        f"def get_config(_):\n"
        f"    return jaxtrain.load_config('vos:smoke', {{'model.family': '{colours.__file__}:colour_family'}})\n"
    )
    masks = predict("--point=12,6,frame=2", "--config.test.flip=true", "--config.prompter.config=prompter.py")
    np.testing.assert_array_equal(masks, [truth(time) == 1 for time in range(6)])


def test_the_prompt_file_is_never_replaced():
    Path("out").mkdir()
    Path("out/annotations.json").write_text(text := json.dumps([{"points": [[2, 6]]}]))
    flags = ["--input=frames", "--prompts=out/annotations.json", "--config.predict.formats=coco", "--overwrite"]
    assert main(["--mode=predict", *SETTINGS, "--output=out", *flags]) == 2
    assert Path("out/annotations.json").read_text() == text


def test_a_mask_that_the_prompt_file_names_is_never_replaced(capsys):
    predict("--point=2,6")
    Path("prompts.json").write_text(json.dumps([{"mask": "out/00003.png", "frame": 3}]))
    assert main(["--mode=predict", *SETTINGS, "--input=frames", "--prompts=prompts.json", "--output=out"]) == 2
    assert "is an input of this command" in capsys.readouterr().err


def test_the_backward_pass_can_be_corrected():
    masks = predict("--point=16,6,frame=3", "--absent=1:1")
    np.testing.assert_array_equal(masks, [(truth(time) == 1) & (time != 1) for time in range(6)])


def test_a_config_without_published_weights_needs_a_run(capsys):
    assert main(["--mode=predict", "--config=vos:smoke", "--input=frames", "--point=2,6", "--output=out"]) == 2
    assert "Pass --weights" in capsys.readouterr().err
