"""Training on, scoring and correcting a user's own videos."""

import json
import resource
import shutil
import signal
import zipfile
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.data.images import read_frame
from jaxtrain.errors import NothingToScore
from jaxtrain.recipes.vos.aot import inference
from jaxtrain.recipes.vos.aot.model import Segmenter
from jaxtrain.recipes.vos.data import datasets
from jaxtrain.recipes.vos.task import make_task
from tests.recipes.vos.layouts import write_davis, write_video
from tests.support import ROOT, assert_workers_agree, snapshot

pytestmark = pytest.mark.xdist_group("vos:smoke")
RELEASED, SIZE = ROOT / "tests/reference/format-1/vos", (33, 49)
MODEL = ["--config=vos:smoke", "--config.precision=fp32", f"--weights={RELEASED}/model.safetensors"]
CLIP = ["--mode=predict", *MODEL, "--input=videos/frames/a", "--mask=videos/masks/a/00000.png"]


@pytest.fixture(autouse=True)
def _work_beside_four_videos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASED / "videos", "videos")


def config(root, **settings):
    return jaxtrain.load_config("vos:smoke", {"data.root": str(root)} | {f"data.{x}": settings[x] for x in settings})


def splits(root, **settings):
    held_out = datasets.held_out_set(data := config(root, **settings).data)
    return (
        [x.name for x in datasets.training_sets(data)[0].videos],
        [x.name for x in held_out.videos],
        held_out.trained_on,
    )


@pytest.mark.parametrize("names", [("train", "valid"), ("Training", "Validation"), ("train", "test")])
def test_a_held_out_folder_is_known_by_any_usual_name(tmp_path, names):
    for name in names:
        write_video(tmp_path / "own" / name / "frames", tmp_path / "own" / name / "masks", size=SIZE)
    assert splits("own") == ([names[0]], [names[1]], False)


def test_videos_without_splits_are_divided_if_there_are_enough(tmp_path):
    trained, held_out, marked = splits("videos")
    assert (sorted(trained + held_out), len(held_out), marked) == (list("abcd"), 1, False)
    assert splits("videos", split="all")[1:] == (list("abcd"), True)
    for name in "cd":
        shutil.rmtree(f"videos/frames/{name}")
    assert splits("videos") == (list("ab"), list("ab"), True)


def test_a_training_list_that_holds_the_validation_videos_is_noticed(tmp_path):
    write_davis(tmp_path / "DAVIS")
    (tmp_path / "DAVIS/ImageSets/2017/trainval.txt").write_text("a\nb\nc")
    assert [splits("DAVIS", train_split=name)[2] for name in ("train", "trainval")] == [False, True]


def test_eval_scores_the_held_out_videos_of_its_own_data_and_all_of_any_other(tmp_path, capsys):
    flags = ["--config.precision=fp32", "--config.stop_at=1", "--config.picture_every=-1", "--workdir=run"]
    assert main(["--config=vos:smoke", "--config.data.root=videos", *flags]) == 0
    (shutil.copytree(tmp_path / "videos", tmp_path / "moved") / "notes.txt").write_text("One more file.")
    assert main(["--mode=pack", "--workdir=run", "--output=packed"]) == 0
    for seed, name in enumerate("abcd", 10):
        write_video(tmp_path / "other/frames" / name, tmp_path / "other/masks" / name, range(4), seed=seed, size=SIZE)

    def scored(flag):
        assert main(["--mode=eval", "--workdir=run", f"--config.data.{flag}", "--output=scores.json"]) == 0
        scores = json.loads((tmp_path / "scores.json").read_text())
        assert scores["on_training_data"] == ("ON TRAINING DATA" in capsys.readouterr().out)
        return len({name[0] for name in scores["per_object"]}), scores["on_training_data"]

    assert [scored(flag) for flag in ("root=moved", "root=other", "split=all")] == [(1, False), (4, False), (4, True)]
    assert scored("root=packed") == (1, False)
    assert scored("val_share=0.9")[1]


def test_fine_tuning_holds_out_nothing_that_its_first_weights_were_trained_on(tmp_path):
    assert (
        main([*MODEL, "--config.data.root=videos", "--config.stop_at=1", "--config.picture_every=-1", "--workdir=run"])
        == 0
    )
    assert json.loads((tmp_path / "run/summary.json").read_text())["on_training_data"]


def test_the_training_split_never_stands_in_for_the_held_out_one(tmp_path):
    for name in ("train", "valid"):
        write_video(tmp_path / "own" / name / "frames", tmp_path / "own" / name / "masks", size=SIZE)
    with pytest.raises(NothingToScore):
        splits("own", train_split="valid")


def own_source(task, config):
    return replace(task, source=lambda: [{}])


def own_task(config):
    return own_source(make_task(config), config)


def wrapped_source(task, config):
    return replace(task, source=lambda: task.source())


def test_a_users_own_source_is_not_scored_on_generated_scenes():
    own, wrapped = (
        jaxtrain.load_config("vos:smoke", {"extend": [f"{__file__}:{x}_source"]}) for x in ("own", "wrapped")
    )
    for settings in (own, jaxtrain.load_config("vos:smoke", {"task": f"{__file__}:own_task"})):
        with pytest.raises(NothingToScore, match="source of your own"):
            jaxtrain.make_task(settings).evaluator()
    assert callable(jaxtrain.make_task(wrapped).evaluator())


def test_workers_read_davis(tmp_path):
    write_davis(tmp_path / "DAVIS")
    assert_workers_agree(config("DAVIS", cached_frames=1000))


def test_the_cache_of_frames_is_bounded_in_bytes(monkeypatch):
    reads = []
    monkeypatch.setattr(datasets, "read_frame", lambda file: reads.append(file) or read_frame(file))
    for frames_that_fit, expected in ((100, 4), (2, 8)):
        data = config("videos", cached_frames=1000, cached_gb=frames_that_fit * 3 * np.prod(SIZE) / 2**30).data
        video = datasets.training_sets(data)[0].videos[0]
        reads.clear()
        assert [video.frame(time % 4).shape for time in range(8)] == [(*SIZE, 3)] * 8
        assert len(reads) == expected


def test_a_davis_submission_has_the_videos_at_its_top(tmp_path):
    write_davis(tmp_path / "DAVIS")
    assert main(["--mode=predict", *MODEL, "--config.data.root=DAVIS", "--output=out"]) == 0
    assert zipfile.ZipFile("out/submission.zip").namelist() == [f"c/{time:05d}.png" for time in range(6)]

    before = snapshot(tmp_path)
    (tmp_path / "linked").mkdir()
    for folder in (tmp_path / "DAVIS").iterdir():
        (tmp_path / "linked" / folder.name).symlink_to(folder)
    assert main(["--mode=predict", *MODEL, "--config.data.root=linked", "--output=DAVIS", "--overwrite"]) == 2
    shutil.rmtree("linked")
    assert snapshot(tmp_path) == before


def test_predicting_into_a_folder_of_masks_is_refused(tmp_path, capsys):
    before = snapshot(tmp_path)
    for name in "ab":
        assert main([*CLIP, f"--output=videos/masks/{name}"]) == 2
        assert "would be overwritten" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_a_full_disk_leaves_the_earlier_masks_and_a_shorter_clip_none_of_them(tmp_path, capsys):
    assert main([*CLIP, "--output=out"]) == 0
    before, unlimited = snapshot(tmp_path / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    (tmp_path / "videos/frames/a/00003.jpg").unlink()
    previous = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, unlimited[1]))  # Enough for a mask, but not for the overlay.
        status = main([*CLIP, "--output=out"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        signal.signal(signal.SIGXFSZ, previous)
    assert (status, snapshot(tmp_path / "out")) == (1, before)
    assert "Could not finish out" in capsys.readouterr().err
    assert main([*CLIP, "--output=out"]) == 0
    assert sorted(path.stem for path in tmp_path.glob("out/*.png")) == ["00000", "00001", "00002"]


@pytest.mark.parametrize("flip", [False, True])
def test_a_correction_is_the_whole_truth_for_its_objects_and_is_remembered_so(monkeypatch, flip):
    tracker = jaxtrain.Tracker.load(RELEASED / "run", overrides={"test.flip": flip})
    first, stripes = np.zeros(SIZE, np.uint8), np.broadcast_to(np.uint8(np.arange(SIZE[1]) % 4), SIZE)
    first[0, :3], frame = [10, 20, 30], np.zeros((*SIZE, 3), np.uint8)
    tracker.track(frame, first)

    remembered, refer = [], inference.make_reference_entries
    monkeypatch.setattr(inference, "predict_labels", lambda *_: stripes)
    monkeypatch.setattr(inference, "make_reference_entries", lambda *x: remembered.append(x[-2]) or refer(*x))
    correction = np.zeros(SIZE, np.uint8)
    correction[:5, :5] = 10
    expected = np.where(correction, 10, 20 * (stripes == 2))
    np.testing.assert_array_equal(tracker.track(frame, correction, absent=[30]), expected)
    np.testing.assert_array_equal(remembered, [expected // 10, expected[:, ::-1] // 10][: 1 + flip])
    for absent, message in (([10], "in this frame's mask"), ([7], "not been given")):
        with pytest.raises(jaxtrain.UsageError, match=message):
            tracker.track(frame, correction, absent)


def test_the_command_line_takes_absent_objects(monkeypatch, capsys):
    monkeypatch.setattr(inference, "predict_labels", lambda *_: np.ones(SIZE, np.uint8))
    assert main([*CLIP, "--output=out", "--absent=00002:1"]) == 0
    assert [np.asarray(Image.open(f"out/{time:05d}.png")).max() for time in (1, 2, 3)] == [1, 0, 1]
    assert main([*CLIP, "--output=out", "--absent=9:1"]) == 2
    assert "go from 00000 to 00003" in capsys.readouterr().err


def test_labels_are_decided_in_bands_of_bounded_size(monkeypatch):
    model, views = Segmenter.from_config(jaxtrain.load_config("vos:r18_deaott")), (inference.View((33, 49), True),)
    logits = list(np.random.default_rng(0).normal(0, 3, (5, 1, 11, 9, 13)).astype(np.float32))
    compiled = inference.predict_labels.lower(model, views, (2160, 3840), [logits], 50).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200e6

    monkeypatch.setattr(inference, "_VALUES_PER_BAND", 50_000)
    whole = np.argmax(inference.probabilities(model, views[0], (67, 90), logits, 47), 0)
    assert (inference.predict_labels(model, views, (67, 90), [logits], 47) == whole).mean() > 0.999


def test_a_new_frame_size_on_a_known_grid_compiles_one_program():
    tracker, compiled = jaxtrain.Tracker.load(RELEASED / "run"), []

    def record(event, duration, **details):
        if event.endswith("/jaxpr_to_mlir_module_duration"):
            compiled.append(details["fun_name"])

    def track(size):
        tracker.reset()
        for mask in (np.ones(size, np.uint8), None, None):
            tracker.track(np.zeros((*size, 3), np.uint8), mask)

    track(SIZE)
    jax.monitoring.register_event_duration_secs_listener(record)
    track((35, 47))
    jax.monitoring.unregister_event_duration_listener(record)
    assert compiled == ["jit(predict_labels)"]
