"""Benchmarks as they are published, exports as their tools write them, and masks that do not fit their frames."""

import json
import logging
import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from jaxtrain import UsageError, load_config
from jaxtrain.cli import main
from jaxtrain.data.clip import open_clip
from jaxtrain.data.masks import MaskReader, object_ids, write_mask
from jaxtrain.recipes.vos.data.datasets import held_out_set, training_sets
from jaxtrain.recipes.vos.prompts.masks import mask_prompts
from tests.recipes.vos.colours import SETTINGS, truth, write_clip
from tests.support import CASES

LAYOUTS, NUMBERED = CASES / "benchmark-layouts", CASES / "numbered-from-one"


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "jaxtrain")


def data(root):
    return load_config("vos:smoke", {"data.root": str(root)}).data


def trained(root):
    return training_sets(data(root))[0].videos


@pytest.mark.parametrize(
    ("layout", "train", "held_out", "archived"),
    [
        ("mose", ["a"], ["b"], "b"),
        ("vost", ["trainv"], ["valv"], "valv"),
        ("lvos", ["trainv"], ["valv"], "Annotations/valv"),
        ("sav", ["v"], ["v/000", "v/001"], "v/000"),
        ("cvat", ["default"], ["default"], "Annotations/default"),
    ],
)
def test_a_published_layout_has_its_own_splits_and_archive(layout, train, held_out, archived):
    videos = trained(LAYOUTS / layout)
    assert [video.name for video in videos] == train
    assert object_ids(videos[0].mask(0))
    assert [video.name for video in held_out_set(data(LAYOUTS / layout)).videos] == held_out
    assert main(["--mode=predict", *SETTINGS, f"--config.data.root={LAYOUTS / layout}", "--output=out"]) == 0
    assert Path(ZipFile("out/submission.zip").namelist()[0]).parent == Path(archived)


def test_sav_train_has_a_mask_for_every_fourth_frame_with_the_smaller_object_on_top():
    write_clip(Path("sav_train/sav_000/sav_000001.mp4"))

    def encoded(region):
        rle = coco_mask.encode(np.asfortranarray(region, np.uint8))
        return rle | {"counts": rle["counts"].decode()}

    masklets = [[encoded(truth(time) == 1), encoded(truth(time) > 0)] for time in (0, 4)]
    Path("sav_train/sav_000/sav_000001_manual.json").write_text(json.dumps({"masklet": masklets}))
    [video] = trained("sav_train")
    assert list(video.labelled) == [0, 4]
    np.testing.assert_array_equal(video.mask(4), truth(4))


def test_labelmes_files_beside_frames_are_masks():
    write_clip(Path("mine/cows"))
    for time, labels in ((0, "ab"), (3, "ba")):
        corners = {"a": [[4 * time, 2], [4 * time + 9, 11]], "b": [[50 - 2 * time, 18], [59 - 2 * time, 29]]}
        outlines = {label: [[x0, y0], [x1, y0], [x1, y1], [x0, y1]] for label, ((x0, y0), (x1, y1)) in corners.items()}
        shapes = [{"label": label, "points": outlines[label], "shape_type": "polygon"} for label in labels]
        content = {"shapes": shapes, "imagePath": f"{time:05d}.png", "imageHeight": 32, "imageWidth": 64}
        Path(f"mine/cows/{time:05d}.json").write_text(json.dumps(content))
    [video] = trained("mine")
    assert list(video.labelled) == [0, 3]
    np.testing.assert_array_equal([video.mask(0), video.mask(3)], [truth(0), truth(3)])


@pytest.mark.parametrize(("name", "time"), [("00001.png", 1), ("0005.png", 5), ("frame_00005.png", 5)])
def test_a_lone_mask_goes_to_the_frame_of_its_number_and_that_is_said(caplog, name, time):
    prompts = mask_prompts(NUMBERED / name, open_clip(NUMBERED / "clip.mp4"), MaskReader())
    assert {prompt.time for prompt in prompts} == {time}
    assert f"{name} is the mask of frame {time:05d}" in caplog.text


def test_a_lone_mask_with_the_number_of_no_frame_is_refused():
    shutil.copy(NUMBERED / "00001.png", "mask-12.png")
    with pytest.raises(UsageError, match=r"mask-12.png is named after no frame"):
        mask_prompts(Path("mask-12.png"), open_clip(NUMBERED / "clip.mp4"), MaskReader())


def test_masks_that_are_shifted_by_one_are_refused():
    with pytest.raises(UsageError, match="shifted by one: they go from 0 to 5, and the frames from 1 to 6"):
        trained(NUMBERED / "data")


def test_masks_without_a_frame_or_a_video_are_counted_and_named(caplog):
    write_clip(Path("mine/frames/v"))
    for name in ("v/00000", "v/00020", "v/00021", "w/00000"):
        write_mask(Path(f"mine/masks/{name}.png"), truth(0))
    assert list(trained("mine")[0].labelled) == [0]
    assert "no image for 2 of the masks: mine/masks/v/00020.png, mine/masks/v/00021.png" in caplog.text
    assert "no video, and are left out: mine/masks/w" in caplog.text


def test_colours_that_do_not_persist_are_refused():
    with pytest.raises(UsageError, match="colours or ids do not persist"):
        trained(CASES / "colours-change/random")


def test_colours_that_swap_are_named_as_suspect(caplog):
    trained(CASES / "colours-change/swapped")
    assert "Suspect masks: objects seem to swap" in caplog.text


def test_a_background_that_is_not_black_is_not_taken_for_an_object():
    with pytest.raises(UsageError, match="Make its background black"):
        trained(CASES / "colours-change/blue_ground")


def test_objects_that_come_and_go_are_not_suspect(caplog):
    write_clip(Path("mine/frames/v"))
    for time, shown in enumerate([[1], [1], [2], [1, 2], [], [1]]):
        write_mask(Path(f"mine/masks/v/{time:05d}.png"), truth(time) * np.isin(truth(time), shown))
    assert list(trained("mine")[0].given) == [0, 2]
    assert "Suspect" not in caplog.text


def test_a_mask_at_the_displayed_size_is_refused_with_the_cause():
    clip = open_clip(CASES / "anamorphic/wide.mp4")
    mask = CASES / "anamorphic/as_displayed.png"
    assert Image.open(mask).size == (96, 48)
    with pytest.raises(UsageError, match=r"pixel aspect is 3:2, so a player shows its 64x48 pixels as 96x48"):
        mask_prompts(mask, clip, MaskReader(pixel_aspect=clip.pixel_aspect))
