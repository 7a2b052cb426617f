"""Reading the layouts, making examples of them, and writing and scoring results."""

import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.engine.build import build
from jaxtrain.recipes.track import decode, geometry
from jaxtrain.recipes.track.evaluate import open_held_out_split
from jaxtrain.recipes.track.layouts import nuscenes
from jaxtrain.recipes.track.layouts.listing import list_split, result_layout
from tests.recipes.track import layouts
from tests.support import CASES, real_data

WHOLE = {"data.train_split": "train", "data.split": "train"}
STILL = {f"augment.{key}": 0.0 for key in ("shift", "scale", "flip", "colour")} | {"augment.random_crop": False}


def opened(root, overrides=None, preset="smoke"):
    return build(jaxtrain.load_config(f"track:{preset}", {"data.root": str(root)} | (overrides or {})))


def frames_of(root, overrides=WHOLE):
    return list_split(opened(root, overrides)[1], training=False).frames


def example(root, overrides=None, preset="smoke", entry=0):
    return opened(root, overrides, preset)[0].source().example(entry, np.random.default_rng(0))


def test_mot_keeps_visible_pedestrians_and_ignores_their_look_alikes(tmp_path):
    frames = frames_of(layouts.mot(tmp_path))
    assert [(x.number, x.objects["id"].tolist()) for x in frames] == [(1, [1]), (2, [1, 4]), (3, []), (7, [1])]
    assert frames[1].objects["ignored"].tolist() == [False, True]
    assert frames[3].objects["box"].tolist() == [[-4.5, 10, 15.5, 40]]
    assert frames_of(tmp_path, WHOLE | {"test.public": True})[0].public_centres.tolist() == [[20, 25], [50, 25]]
    empty = example(tmp_path, WHOLE, entry=2)
    assert not empty["hm"].any() and not empty["mask"].any()


def test_data_without_val_is_halved_and_copies_of_a_video_count_once(tmp_path):
    for detector in ("DPM", "FRCNN", "SDP"):
        layouts.mot(tmp_path, name=f"MOT17-02-{detector}")
    _, config = opened(tmp_path)
    assert [[x.number for x in list_split(config, training).frames] for training in (True, False)] == [[1, 2, 3], [7]]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(",", ";").replace("\n", ";;\n"),
        lambda text: text.replace(",", " "),
        lambda text: text.replace(",", ", ").replace("1, 1, 10", "1.0, 1.0, 1e1"),
        lambda text: "".join(text.splitlines(True)[i] for i in (6, 3, 0, 4, 1, 5, 2)),
    ],
)
def test_rows_as_people_save_them(tmp_path, saved):
    clean, other = layouts.mot(tmp_path / "a"), layouts.mot(tmp_path / "b", saved(layouts.MOT_ROWS))
    np.testing.assert_equal(*([(x.objects, x.raw_labels) for x in frames_of(root)] for root in (clean, other)))


@pytest.mark.parametrize(
    ("layout", "row", "message"),
    [
        (layouts.mot, "3,1,10,10", "found 4 columns"),
        (layouts.mot, "3,1,10,ten,5,5,1,1,1", "column 4 must be a finite number, not 'ten'"),
        (layouts.mot, "3;1;10,5;10;5;5;1;1;1", "column 3 must be a finite number, not '10,5'"),
        (layouts.mot, '3,1,"1,686",10,5,5,1,1,1', "column 3 must be a finite number, not '1,686'"),
        (layouts.mot, "3,1.5,10,10,5,5,1,1,1", "column 2 must be a whole number"),
        (layouts.mot, "3,1,10,10,-5,5,1,1,1", "the box is -5 wide"),
        (layouts.mot, "3,1,10,10,5,5,1,14,1", "MOT has no class 14"),
        (layouts.mot, "1,1,10,10,5,5,1,1,1", "an earlier line has the id 1 in frame 1"),
        (layouts.kitti, "5 9 Cra 0 0 0 1 1 9 9 3 3 20 -20 1 40 0", "Unknown type 'cra'"),
        (layouts.kitti, "5 9 Car 0 0 0 1 1 9 9 3 3 20 -20 1 nan 0", "column 16 must be a finite number"),
    ],
)
def test_a_malformed_row_names_its_file_and_line(tmp_path, layout, row, message):
    rows = layouts.MOT_ROWS if layout is layouts.mot else layouts.KITTI_ROWS
    with pytest.raises(jaxtrain.UsageError, match=rf"\.txt, line {len(rows.splitlines()) + 1}: {re.escape(message)}"):
        frames_of(layout(tmp_path, rows + row))


def test_kitti_in_either_spelling_and_in_its_archives_folders(tmp_path):
    archives = [f"data_tracking_{name}" for name in ("image_2", "label_2", "calib")]
    roots = layouts.kitti(tmp_path / "a"), layouts.kitti(tmp_path / "b", keys=("P2", "R0_rect:"), archives=archives)
    (first, second), other = map(frames_of, roots)
    np.testing.assert_equal(
        [first.objects, first.calib, second.objects], [other[0].objects, layouts.CALIB, other[1].objects]
    )
    assert (first.objects["label"].tolist(), first.objects["ignored"].tolist()) == ([-1, 1, 1], [True, False, True])
    assert second.objects["label"].tolist() == [1, 0]
    assert example(roots[0], STILL, "smoke,ddd")["hm"][4, 10].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("layout", "preset", "overrides", "message"),
    [
        (layouts.mot, "smoke,pose", {}, "no joints labels for the hps head"),
        (layouts.mot, "smoke,ddd", {}, "no depth labels for the dep head"),
        (layouts.kitti, "smoke", {"model.heads": ["velocity"]}, "no velocity labels"),
        (layouts.kitti, "smoke,fusion", {}, "no radar_pc"),
        (lambda root: layouts.kitti(root, keys=None), "smoke,ddd", {}, "need the camera's calibration"),
        (layouts.pose, "smoke,ddd", {"data.focal_length": 0.0}, "need the camera's calibration"),
        (layouts.kitti, "smoke", {"data.classes": ["Car", "Bus"]}, "has the class 'pedestrian'"),
        (layouts.mot, "smoke", {"data.train_split": "test"}, "has no split 'test'"),
        (layouts.mot, "smoke", {"data.size": [36, 48]}, "multiples of 8"),
        (layouts.mot, "smoke", {"model.heads": ["dd"]}, "Unknown head"),
        (layouts.mot, "smoke", {"model.radar.enabled": True}, "It needs ddd"),
    ],
)
def test_what_cannot_be_learned_is_refused_at_start(tmp_path, layout, preset, overrides, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        example(layout(tmp_path), overrides, preset)


def test_a_still_image_gets_motion_from_its_crops(tmp_path):
    quiet = {f"augment.prior.{key}": 0.0 for key in ("jitter", "lost", "false")}
    found = example(layouts.pose(tmp_path), quiet | {"augment.shift": 0.05}, "smoke,pose")
    objects = decode.targets_to_objects(found)
    peak = np.unravel_index(found["pre_hm"].argmax(), found["pre_hm"].shape)[1::-1]
    np.testing.assert_equal(peak, (4 * (objects["point"] + objects["tracking"])[0]).astype(int))
    assert abs(found["tracking"][0] - found["reg"][0]).max() > 0.01
    assert found["hps_mask"][0].sum() == 32


def test_a_mirror_turns_the_radar_and_the_velocity_with_the_image(tmp_path):
    root, settings = layouts.nuscenes(tmp_path), {"data.size": [64, 96], "model.radar.pillar": [1.5, 1.0, 1.0]}
    plain, mirrored = (example(root, settings | {"augment.flip": x}, "smoke,fusion") for x in (0.0, 1.0))
    assert (plain["velocity"][0].tolist(), mirrored["velocity"][0].tolist()) == ([3, 0, 4], [-3, 0, 4])
    for found, vx in ((plain, 3), (mirrored, -3)):
        np.testing.assert_allclose(found["pc_hm"].reshape(-1, 3)[found["ind"][0]], [10 / 60, vx, 4])
    assert not example(root, {"augment.flip": 1.0, "model.heads": ["ddd", "velocity"]})["velocity_mask"].any()


@pytest.mark.parametrize("forget", [0.0, 1.0])
def test_history_learns_from_first_frames_too(forget):
    source = opened("", {"model.history.forget": forget, "model.prior": True}, "smoke,history")[0].source()
    examples = [source.example(1, np.random.default_rng(seed)) for seed in range(10)]
    first = [x for x in examples if not x["history_mask"].any()]
    assert bool(first) == bool(forget)
    assert all(x["hm_new_mask"].any() and not (x["hm_old_mask"].any() or x["pre_hm"].any()) for x in first)


def test_history_tells_old_objects_from_new_and_ignores_regions_in_both(tmp_path):
    settings = WHOLE | {"data.size": [64, 96], "model.history.frames": 1, "model.history.forget": 0.0}
    source = opened(layouts.mot(tmp_path), settings, "smoke,history")[0].source()
    examples = [source.example(1, np.random.default_rng(seed)) for seed in range(12)]
    assert {(x["hm_old_mask"][0], x["hm_new_mask"][0], x["history_mask"].any()) for x in examples} == {
        (1, 0, True),
        (0, 1, False),
    }
    assert all(x[name][8, 15] == 1 for x in examples for name in ("hm_old", "hm_new"))


@pytest.fixture(scope="module")
def augmented():
    settings = {"augment.random_crop": True, "augment.flip": 0.5, "augment.rotation_std": 10.0, "augment.colour": 0.4}
    return opened("", settings, "smoke,fusion")[0].source()


@given(seed=st.integers(0, 2**32 - 1))
def test_any_example_is_finite_and_each_slot_sits_on_a_peak(augmented, seed):
    found = augmented.example(seed % len(augmented), np.random.default_rng(seed))
    assert all(np.isfinite(x).all() for x in found.values())
    assert (found["hm"].ravel()[found["ind"][found["mask"] > 0]] == 1).all()


def exported(config, folder, change=lambda objects: objects):
    """The labels as results, and their scores through the command line."""
    dataset = open_held_out_split(config)
    tables = [[frame.objects.select(~frame.objects["ignored"]) for frame in video.frames] for video in dataset.videos]
    results = [[change(x.with_columns(score=np.ones(x.count))) for x in video] for video in tables]
    result_layout(dataset).write_results(config, folder, dataset, results)
    flags = [f"--config.{key}={config[key]}" for key in ("data.root", "data.split", "model.heads")]
    assert main(["--mode=score", "--config=track", *flags, f"--input={folder}", f"--output={folder}/scores.json"]) == 0
    return json.loads((folder / "scores.json").read_text())


@pytest.mark.parametrize(
    ("layout", "heads", "names"),
    [
        (layouts.mot, ["tracking"], ["MOTA", "IDF1", "HOTA"]),
        (layouts.kitti, ["tracking", "ddd"], ["MOTA", "MOTA_car", "HOTA", "depth_matched"]),
        (layouts.crowdhuman, ["tracking"], ["AP"]),
        (layouts.pose, ["pose"], ["AP", "pose_AP"]),
        (layouts.nuscenes, ["tracking", "ddd"], ["MOTA", "MOTA_barrier", "depth_matched"]),
        (layouts.nuscenes, ["ddd"], ["AP"]),
        (lambda _: real_data("MOT17"), ["tracking"], ["MOTA", "IDF1", "HOTA"]),
        (lambda _: real_data("kitti"), ["tracking", "ddd"], ["MOTA", "IDF1"]),
        (lambda _: real_data("kitti") / "object", ["ddd"], ["AP"]),
        (lambda _: real_data("coco"), ["tracking"], ["AP50"]),
    ],
)
def test_the_labels_pass_through_the_export_with_a_perfect_score(tmp_path, layout, heads, names):
    _, config = opened(layout(tmp_path / "data"), WHOLE | {"model.heads": heads, "data.min_visibility": 0.0})
    scores = exported(config, tmp_path / "out")
    assert [scores[name] for name in names] == pytest.approx([1] * len(names))
    assert (scores["baseline"], scores.get("depth_error", 0)) == pytest.approx((0, 0), abs=1e-5)


def test_mistakes_cost_what_mota_says(tmp_path):
    """Of four pedestrians one is too hidden to be in the results, and the other changes its id twice."""
    ids = iter(range(10**12, 10**13))
    scores = exported(
        opened(layouts.mot(tmp_path), WHOLE)[1], tmp_path / "out", lambda x: x.with_columns(id=x["id"] + next(ids))
    )
    assert [scores[name] for name in ("misses", "id_switches", "false_positives", "MOTA")] == [1, 2, 0, 0.25]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,1,10,10,20,30", "has the frames 1, which data.split lacks"),
        ("7,-1,1,1,5,5\n7,-1,9,9,5,5", "has no track ids"),
    ],
)
def test_results_that_would_score_wrongly_are_refused(tmp_path, rows, message):
    layouts.write(tmp_path / "out" / "walk.txt", rows)
    with pytest.raises(jaxtrain.UsageError, match=message):
        opened(layouts.mot(tmp_path))[0].score(tmp_path / "out")


def test_labels_without_an_id_may_repeat(tmp_path):
    root = layouts.mot(tmp_path, layouts.MOT_ROWS + "7,-1,60,5,9,9,0,7,1\n7,-1,80,5,9,9,0,7,1\n")
    assert exported(opened(root)[1], tmp_path / "out")["MOTA"] == 1


def test_kittis_targets_decode_back_to_its_labels():
    """The decoder adds the offset to the box's middle, and the target is from its cell: up to 4 pixels off."""
    for root in (real_data("kitti"), real_data("kitti") / "object"):
        task, config = opened(root, WHOLE | STILL, "kitti,ddd")
        for entry, frame in enumerate(open_held_out_split(config).frames):
            found = task.source().example(entry, np.random.default_rng(0))
            true = frame.objects.select(~frame.objects["ignored"])
            ours = decode.to_frame_coordinates(
                decode.targets_to_objects(found), found["crop"].astype(float) / 4, frame.calib
            )
            np.testing.assert_allclose(ours["size"], true["size"], atol=1e-5)
            np.testing.assert_allclose(ours["location"][:, 2], true["location"][:, 2], atol=1e-4)
            assert (abs(ours["location"] - true["location"]) < 4 * true["depth"][:, None] / frame.calib[0, 0]).all()
            assert abs(geometry.wrap_angles(ours["yaw"] - true["yaw"])).max() < 0.03


def test_nuscenes_boxes_are_in_the_worlds_frame(tmp_path):
    _, config = opened(layouts.nuscenes(tmp_path), preset="smoke,fusion")
    dataset, logits = open_held_out_split(config), np.eye(8)[6]
    assert [len(video.frames) for video in dataset.videos] == [2, 2]
    tables = [[frame.objects for frame in video.frames] for video in dataset.videos]
    found = [
        [x.with_columns(score=np.ones(x.count), attributes=np.tile(logits, (x.count, 1))) for x in video]
        for video in tables
    ]
    nuscenes.write_submission(config, tmp_path, dataset, found)
    [car] = json.loads((tmp_path / nuscenes.SUBMISSION_FILE).read_text())["results"]["t2"]  # Barriers are not tracked.
    assert (car["translation"], car["size"], car["velocity"]) == ([110, 200, 0.75], [2, 4, 1.5], [4, -3])
    assert (car["tracking_id"], car["attribute_name"]) == ("1-1-1", "vehicle.parked")
    forwards, _, up = Rotation.from_quat(np.roll(car["rotation"], -1)).as_matrix().T
    np.testing.assert_allclose([forwards, up], [[0, -1, 0], [0, 0, 1]], atol=1e-9)


MOT_CASES = CASES / "mot-frames-and-classes"


@pytest.mark.parametrize("case", ["cars", "cvat", "ten_columns"])
def test_each_row_stays_with_its_frame(case):
    assert [frame.objects["box"][:, 0].tolist() for frame in frames_of(MOT_CASES / case)] == [[4], [5], [6], [7]]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("gt_from_zero", "shifted by one: they go from 0 to 3, and the frames from 1 to 4"),
        ("zero", "shifted by one: they go from 1 to 4, and the frames from 0 to 3"),
        ("stepped", "no image for 3 of the rows: .*gt.txt, line 2"),
    ],
)
def test_rows_that_miss_their_frames_are_refused(case, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        frames_of(MOT_CASES / case)


def test_an_empty_label_file_is_refused(tmp_path):
    root = shutil.copytree(MOT_CASES / "cars", tmp_path / "set")
    (root / "train/s/gt/gt.txt").write_text("\n")
    with pytest.raises(jaxtrain.UsageError, match=r"gt.txt is empty"):
        frames_of(root)
