"""`--mode=label`, with a teacher whose right answers are known."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxtrain import load_config
from jaxtrain.cli import main
from jaxtrain.data.masks import VOID, write_mask
from jaxtrain.recipes.vos.data.datasets import training_sets
from jaxtrain.recipes.vos.family import Proposal
from jaxtrain.recipes.vos.labelling import folder, teacher
from jaxtrain.recipes.vos.labelling.discovery import choose_objects, own_motion
from tests.recipes.vos.colours import SETTINGS, clip_frames, truth, write_clip
from tests.support import snapshot, start_pair

LABEL = ["--mode=label", *SETTINGS, "--input=footage", "--output=out"]
TRUTH = [truth(time) for time in range(6)]


@pytest.fixture(autouse=True)
def _work_beside_footage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(Path("footage/a"))


def label(*flags):
    assert main([*LABEL, *flags]) == 0


def masks(name="a"):
    return np.array([Image.open(file) for file in sorted(Path("out/masks", name).iterdir())])


def record(name="a"):
    return json.loads(Path(f"out/model-labelled/{name}.json").read_text())


def assert_same_objects(found, expected):
    """The ids may differ."""
    pairs = np.unique(np.stack([np.ravel(found), np.ravel(expected)]), axis=1)
    assert len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1]


def test_objects_are_found_in_files_and_folders_and_the_result_trains_as_it_is():
    write_clip(Path("footage/b.mp4"))
    label()
    assert_same_objects(masks("a"), TRUTH)
    assert (masks("b") > 0).mean() == pytest.approx((masks("a") > 0).mean(), rel=0.3)
    assert (record()["model_labelled"], record()["teacher"]) == (True, "colours")
    assert [row["origin"] for row in record("b")["objects"]] == ["found"] * 2
    [data_set] = training_sets(load_config("vos:smoke", {"data.root": "out"}).data)
    assert [(video.name, len(video.labelled)) for video in data_set.videos] == [("a", 6), ("b", 6)]


@pytest.mark.parametrize("file", ["a.png", "masks/a/00000.png", "masks/a/3.png", "a.json"])
def test_prompts_beside_a_video_give_the_objects_and_their_ids(file):
    if file.endswith(".json"):
        Path("footage", file).write_text(json.dumps([{"id": 7, "frame": 2, "points": [[12, 6]]}]))
    else:
        write_mask(Path("footage", file), 7 * (truth(3 if "3" in file else 0) == 1).astype(np.uint8))
    label()
    np.testing.assert_array_equal(masks(), 7 * (np.array(TRUTH) == 1))


def test_further_objects_are_found_beside_the_users():
    write_mask(Path("footage/a.png"), (truth(0) == 1).astype(np.uint8))
    label("--config.label.extra_objects=3")
    np.testing.assert_array_equal(masks(), TRUTH)


def test_every_nth_frame_is_kept_and_so_is_a_users_mask_with_its_void():
    mine = truth(3)
    mine[:2] = VOID
    write_mask(Path("footage/masks/a/00003.png"), mine)
    before = snapshot(Path("footage"))
    label("--config.label.every=2")
    assert sorted(file.stem for file in Path("out/frames/a").iterdir()) == ["00000", "00002", "00003", "00004"]
    np.testing.assert_array_equal(masks(), [truth(0), truth(2), mine, truth(4)])
    assert snapshot(Path("footage")) == before


@pytest.mark.parametrize("prompted", [False, True])
def test_doubtful_pixels_are_void_and_only_a_found_object_is_dropped_for_them(prompted):
    frames = clip_frames()
    for time in range(1, 6):
        frames[time][truth(time) == 2] = (0, 0, 170)
    write_clip(Path("footage/a"), frames)
    if prompted:
        write_mask(Path("footage/a.png"), truth(0))
    label()
    assert (masks()[1:][np.array(TRUTH[1:]) == 2] == VOID).all()
    assert_same_objects(masks()[0], truth(0) if prompted else truth(0) == 1)
    flags = sorted((row["doubtful"], row["dropped"]) for row in record()["objects"])
    assert flags == [(False, False), (True, not prompted)]


def test_a_video_without_objects_is_left_out(caplog):
    write_clip(Path("footage/blank"), [np.zeros((32, 64, 3), np.uint8)] * 3)
    label()
    assert "blank (2 of 2) is left out" in caplog.text
    assert [path.name for path in Path("out/frames").iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("owner", "name", "calls"), [(teacher, "write_mask", 8), (folder.LabelledFolder, "_move", 3)], ids=["mid", "move"]
)
def test_a_killed_run_goes_on_and_keeps_corrections(monkeypatch, owner, name, calls):
    write_clip(Path("footage/b"))
    original, remaining = getattr(owner, name), iter(range(calls))

    def dying(*arguments):
        if next(remaining, None) is None:
            raise SystemExit
        original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(owner, name, dying)
        main(LABEL)
    write_mask(Path("out/masks/a/00002.png"), truth(5))
    label()
    assert_same_objects(masks("b"), TRUTH)
    assert len(list(Path("out/frames/b").iterdir())) == 6
    np.testing.assert_array_equal(masks("a")[2], truth(5))


def test_a_video_that_another_process_has_is_left_to_it():
    write_clip(Path("footage/b"))
    with folder.LabelledFolder(Path("out")).claim("a"):
        label()
    assert [path.name for path in Path("out/frames").iterdir()] == ["b"]


@pytest.mark.slow
def test_joined_processes_share_the_videos(tmp_path):
    for name in "bc":
        write_clip(Path("footage", name))
    pair = start_pair("--mode=label", *SETTINGS, f"--input={tmp_path}/footage", f"--output={tmp_path}/out")
    assert [process.wait() for process in pair] == [0, 0]
    for name in "abc":
        assert_same_objects(masks(name), TRUTH)
        assert f"<h2>{name}</h2>" in Path("out/index.html").read_text()


def test_other_settings_are_named_and_change_nothing(caplog):
    label()
    before = snapshot(Path("out"))
    label("--config.label.every=3")
    assert "with other settings: a." in caplog.text
    assert snapshot(Path("out")) == before


def test_a_videos_name_stays_text_on_the_page():
    shutil.move("footage/a", "footage/<b>#1")
    label()
    page = Path("out/index.html").read_text()
    assert "<b>" not in page
    assert 'src="model-labelled/%3Cb%3E%231.jpg"' in page


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--output=mine", "did not make it"),
        ("--output=footage/out", "add to the data"),
        ("--input=mine", "no video files"),
        ("--input=missing", "does not exist"),
        ("--point=3,3", "beside it"),
        ("--config.label.every=0", "label.every"),
        ("--config.label.area=0.5,0.1", "label.area"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(flag, cause, capsys):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    before = snapshot(Path())
    assert main([*LABEL, flag]) == 2
    assert cause in capsys.readouterr().err
    assert snapshot(Path()) == before


def box(top, left, side):
    logits = np.full((64, 64), -9, np.float32)
    logits[top : top + side, left : left + side] = 9
    return Proposal(logits, 0.9)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60), st.integers(1, 50)), max_size=12), st.integers(1, 5))
def test_found_objects_overlap_neither_each_other_nor_the_users(boxes, count):
    occupied = box(20, 20, 10).logits > 0
    found = choose_objects([box(*x) for x in boxes], np.zeros((256, 256), np.float32), occupied, count, (0.002, 0.3))
    assert len(found) <= count
    assert np.max(sum(found, occupied.astype(int))) == 1
    assert all(0 < mask.mean() <= 0.3 for mask in found)


def test_an_object_that_moves_against_the_camera_is_chosen_first_and_then_one_that_touches_it():
    texture = np.random.default_rng(0).integers(0, 256, (80, 80, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    first, second = texture[:256, :256].copy(), texture[:256, 6:262].copy()
    first[120:160, 120:160] = second[124:164, 120:160] = texture[270:310, 270:310]
    moving, touching, apart = box(30, 30, 10), box(30, 20, 10), box(5, 5, 11)
    nothing = np.zeros((64, 64), bool)
    found = choose_objects([apart, touching, moving], own_motion(first, second), nothing, 2, (0.002, 0.3))
    np.testing.assert_array_equal(found, [moving.logits > 0, touching.logits > 0])
