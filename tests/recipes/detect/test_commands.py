"""Scores, and training and predicting as a user does."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.data.boxes.listing import list_split, with_class_indices
from jaxtrain.data.boxes.precision import COCO_METRICS
from jaxtrain.data.boxes.records import AnnotatedImage, Box
from jaxtrain.data.images import read_frame
from jaxtrain.data.playback import Playback
from jaxtrain.data.video_files import VideoFile
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.engine.build import build
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.recipes.detect import losses, metrics, results
from jaxtrain.recipes.detect.inference import Detections
from tests.recipes.detect.layouts import coco, save_images, write, written
from tests.support import named_noise, read_rows, real_data

pytestmark = pytest.mark.slow


def scored(root, folder, *flags):
    scoring = ["--mode=score", "--config=detect", f"--config.data.root={root}", f"--input={folder}", *flags]
    assert main([*scoring, f"--output={folder}/scores.json"]) == 0
    return json.loads((folder / "scores.json").read_text())


@pytest.mark.parametrize("spread", [0, 5])
def test_exported_boxes_score_as_with_pycocotools_on_the_real_file(tmp_path, spread):
    root, rng, exported = real_data("coco"), np.random.default_rng(0), []
    data = build(jaxtrain.load_config("detect", {"data.root": str(root)}))[1].data
    for image in with_class_indices(list_split(data, "val"), data):
        rows = [
            (*box.corners + np.tile(rng.normal(0, spread, 2), 2), rng.random(), box.category) for box in image.boxes
        ]
        exported += results.to_coco_results(data, image.id, Detections.from_rows(rows))
    results.write_results(tmp_path, exported)

    truth = COCO(root / "annotations/instances_val2017.json")
    judge = COCOeval(truth, truth.loadRes(str(tmp_path / results.RESULTS_FILE)), "bbox")
    for stage in (judge.evaluate, judge.accumulate, judge.summarize):
        stage()
    scores = scored(root, tmp_path)
    assert [scores[name] for name in COCO_METRICS] == pytest.approx(judge.stats[:6])
    assert 0.1 < scores["AP"] < 0.9 if spread else scores["AP"] == pytest.approx(1)


def test_finding_nothing_scores_zero_and_strange_detections_are_named(tmp_path, capsys):
    write(tmp_path / results.RESULTS_FILE, "[]")
    scores = scored(written(coco, tmp_path / "data"), tmp_path, "--config.test.metric=VOC_AP")
    assert scores["AP"] == scores["AP50"] == scores["VOC_AP"] == 0
    write(
        tmp_path / results.RESULTS_FILE,
        json.dumps([{"image_id": 100, "category_id": 0, "bbox": [0, 0, 1, 1], "score": 1}]),
    )
    assert main(["--mode=score", "--config=detect", f"--config.data.root={tmp_path}/data", f"--input={tmp_path}"]) == 2
    assert "no category_id 0" in capsys.readouterr().err


def test_a_file_name_wins_over_an_id(tmp_path):
    found = {"image_id": 100, "file_name": "b.png", "category_id": 20, "bbox": [10, 20, 22, 40], "score": 1}
    write(tmp_path / results.RESULTS_FILE, json.dumps([found]))
    assert scored(written(coco, tmp_path / "data"), tmp_path)["AP"] == pytest.approx(1 / 3)


def test_voc_ap_by_hand():
    first, second, difficult, elsewhere = ((x, 0, x + 10, 10) for x in (0, 20, 40, 60))
    truth = AnnotatedImage(1, "", Path(), [Box(first, 0), Box(second, 0), Box(difficult, 0, True), Box(elsewhere, 1)])
    # A hit, neither, a second detection, the wrong class, and a hit at an IoU of exactly a half.
    rows = [(*first, 0.9, 0), (*difficult, 0.8, 0), (*first, 0.7, 0), (*elsewhere, 0.6, 0), (20, 0, 25, 10, 0.5, 0)]
    assert metrics.voc_average_precision([truth], [Detections.from_rows(rows)]) == pytest.approx(
        ((6 * 1 + 5 * 2 / 4) / 11 + 0) / 2
    )


def test_fine_tuning_to_one_class_at_two_sizes_and_predicting(tmp_path, caplog, monkeypatch):
    root, run, out = tmp_path / "data", tmp_path / "run", tmp_path / "out"
    for split in ("train", "val"):
        coco(root, split)
        content = json.loads((path := root / f"annotations/instances_{split}.json").read_text())
        boxes = [entry | {"category_id": 7} for entry in content["annotations"]]
        write(path, json.dumps(content | {"categories": content["categories"][:1], "annotations": boxes}))
    tensors = named_noise(variable_shapes(build(jaxtrain.load_config("detect:smoke"))[0]))
    safetensors.numpy.save_file(tensors, tmp_path / "shapes.safetensors")

    traced = []
    resize_batch = losses.resize_batch

    def record_side(images, boxes, side):
        traced.append(side)
        return resize_batch(images, boxes, side)

    monkeypatch.setattr(losses, "resize_batch", record_side)
    settings = ["steps=8", "log_every=1", "augment.sizes=32,64", "augment.size_every=1", "data.max_objects=1"]
    settings += [
        f"data.root={root}",
        "optimizer.frozen=backbone.*,neck.*,fpn.*",
        "test.square=false",
        "test.threshold=0",
    ]
    flags = ["--config=detect:smoke", f"--weights={tmp_path}/shapes.safetensors", *(f"--config.{x}" for x in settings)]
    assert main([*flags, f"--workdir={run}"]) == 0
    sizes = [row["train/size"] for row in read_rows(run)[1:]]
    assert sorted(traced) == [32, 64] and np.count_nonzero(np.diff(sizes)) > 1
    assert "they start anew: cls_preds.0.bias, cls_preds.0.weight, cls_preds.1.bias" in caplog.text
    assert read_rows(run)[-1]["data/dropped_boxes"] == 16 and "past data.max_objects=1" in caplog.text
    assert main(["--mode=export", f"--workdir={run}", f"--output={tmp_path}/tuned.safetensors"]) == 0
    name = "neck.cv1.convs.0.weight"
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "tuned.safetensors")[name], tensors[name])

    def predicted(*flags):
        assert main(["--mode=predict", f"--workdir={run}", f"--output={out}", "--config.test.square=true", *flags]) == 0
        found = json.loads((out / results.RESULTS_FILE).read_text())
        assert {entry["category_id"] for entry in found} == {7}
        return found

    assert {entry["image_id"] for entry in predicted()} == {100, 101, 102, 103}
    save_images(tmp_path / "photos/inner")
    write(tmp_path / "photos/broken.jpg", "cut off")
    found = [x["bbox"] for x in predicted(f"--input={tmp_path}/photos") if x["file_name"] == "inner/d.png"]
    assert all(x >= 0 and y >= 0 and x + width <= 100.01 and y + height <= 40.01 for x, y, width, height in found)
    assert found and read_frame(out / "pictures/inner/d.png").shape == (40, 100, 3)
    with VideoWriter(tmp_path / "clip.mp4", Playback(Fraction(1, 10))) as clip:
        for _ in range(5):
            clip.write(read_frame(tmp_path / "photos/inner/a.png"))
    assert {entry["image_id"] for entry in predicted(f"--input={tmp_path}/clip.mp4")} == {1, 2, 3, 4, 5}
    assert [frame.shape for frame in VideoFile(out / "detections.mp4")] == [(60, 80, 3)] * 5
