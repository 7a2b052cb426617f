"""Reading boxes in three formats, and augmenting them."""

import json
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.config.settings import settings_from
from jaxtrain.data.boxes.listing import list_split
from jaxtrain.engine.build import build, make_loader
from jaxtrain.recipes.detect import augment
from tests.recipes.detect.layouts import COLOURS, NAMES, coco, save_images, voc, write, written, yolo

SMALL = {"data.size": 64, "batch_size": 4, "steps": 10, "augment.mixup": 0.3, "data.min_box": 2.0, "data.threads": 1}


def opened(root, settings=None):
    return build(jaxtrain.load_config("detect:published", SMALL | {"data.root": str(root)} | (settings or {})))


def batches(root, count, first=0, settings=None):
    with closing(make_loader(*opened(root, settings)).batches(first)) as stream:
        return [next(stream).arrays for _ in range(count)]


def test_the_three_formats_give_the_same_batches(tmp_path):
    roots = [written(layout, tmp_path / layout.__name__) for layout in (coco, voc, yolo)]
    assert [opened(root)[1].data.classes for root in roots] == [NAMES] * 3
    assert [opened(root)[1].data.class_ids for root in roots] == [[7, 20, 21], [1, 2, 3], [0, 1, 2]]
    expected, *others = (batches(root, 12) for root in roots)
    assert sum((batch["labels"] >= 0).sum() for batch in expected) > 50
    for found in others:
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_equal([ours["image"], ours["labels"]], [theirs["image"], theirs["labels"]])
            np.testing.assert_allclose(ours["boxes"], theirs["boxes"], atol=1e-3)


@pytest.mark.parametrize("layout", [coco, voc, yolo])
def test_files_saved_on_windows_read_the_same(tmp_path, layout):
    data = opened(written(layout, tmp_path))[1].data
    expected = list_split(data, "train")
    for path in (path for path in tmp_path.rglob("*.*") if path.suffix != ".png"):
        path.write_bytes((path.read_text() + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert list_split(data, "train") == expected


def test_labelling_tools_layouts(tmp_path):
    save_images(tmp_path / "valid/images")
    write(tmp_path / "valid/labels/a.txt", "3 0.1 0.2 0.5 0.1 0.3 0.9")
    listing = list_split(data_of(tmp_path), "val")
    assert (listing.categories, listing.images[0].boxes[0].corners) == ({3: "3"}, (0.1, 0.1, 0.5, 0.9))

    voc(tmp_path / "VOC2007", "test")
    (tmp_path / "VOC2007/Annotations/c.xml").unlink()
    (tmp_path / "VOC2007/Annotations").rename(tmp_path / "beside")
    save_images(tmp_path / "beside")
    voc(tmp_path / "VOC2007", "test")
    images = list_split(data_of(tmp_path), "beside+VOC2007/test").images
    assert [(image.id, len(image.boxes)) for image in images] == list(enumerate([2, 1, 0, 1, 2, 1, 1, 1], 1))


def test_joined_splits_may_lack_classes(tmp_path):
    written(voc, tmp_path)
    write(tmp_path / "ImageSets/Main/train.txt", "b")
    write(tmp_path / "ImageSets/Main/val.txt", "a")
    listing = list_split(data_of(tmp_path), "train+val")
    names = [listing.categories[box.category] for image in listing.images for box in image.boxes]
    assert names == ["no", "cat", "traffic light"]


def test_yolo_names_are_found_and_must_agree(tmp_path):
    write(written(yolo, tmp_path) / "coco.yaml", "names: [person, bicycle, car]")
    assert list(list_split(data_of(tmp_path), "val").categories.values()) == NAMES
    (tmp_path / "data.yaml").rename(tmp_path / "mine.yaml")
    with pytest.raises(jaxtrain.UsageError, match="different classes"):
        list_split(data_of(tmp_path), "val")
    for name in ("coco.yaml", "mine.yaml"):
        (tmp_path / name).unlink()
    write(tmp_path / "labels/train/classes.txt", "\n".join(NAMES))
    assert list(list_split(data_of(tmp_path), "val").categories.values()) == NAMES


def test_an_unreadable_tile_spoils_only_its_own_example(tmp_path):
    (written(coco, tmp_path) / "train/b.png").write_text("cut off")
    with closing(make_loader(*opened(tmp_path, {"augment.mixup": 0.0})).batches()) as stream:
        assert [len(next(stream).unreadable) for _ in range(5)] == [1] * 5


def data_of(root):
    return jaxtrain.load_config("detect", {"data.root": str(root)}).data


@pytest.fixture(scope="module")
def coloured(tmp_path_factory):
    settings = {"augment.hsv": [0.0] * 3, "augment.mixup": 0.0, "augment.mosaic": 0.8, "augment.nine_tiles": 0.5}
    settings |= {"augment.vertical_flip": 0.5, "data.size": 128}
    return opened(written(coco, tmp_path_factory.mktemp("coco")), settings)[0].source()


@given(st.integers(0, 3), st.integers(0, 9999))
def test_boxes_stay_on_their_objects(coloured, entry, seed):
    example = coloured.example(entry, np.random.default_rng(seed))
    for (x1, y1, x2, y2), label in zip(example["boxes"].round().astype(int), example["labels"], strict=True):
        inside = example["image"][y1 + 2 : y2 - 2, x1 + 2 : x2 - 2]
        assert label < 0 or not inside.size or (inside == COLOURS[label]).all(-1).mean() > 0.9


def test_nine_tiles_surround_the_first():
    tiles = [augment.Sample(np.full((8, 8, 3), n, np.uint8), np.zeros((0, 4)), np.zeros(0)) for n in range(9)]
    canvas = augment.mosaic(tiles, 8, np.random.default_rng(1)).image[..., 0]
    np.testing.assert_equal(canvas[np.ix_([0, 8, 15], [0, 8, 15])], [[8, 1, 2], [7, 0, 3], [6, 5, 4]])


def test_a_tilted_box_is_the_hull_of_its_corners():
    image = np.zeros((200, 200, 3), np.uint8)
    image[80:120, 70:130] = 255
    changes = {"augment.rotation": 40.0, "augment.shear": 10.0, "augment.perspective": 0.001}
    sample, rng = augment.Sample(image, np.array([[70, 80, 129, 119]]), np.zeros(1)), np.random.default_rng(0)
    settings = settings_from(augment.AugmentSettings, jaxtrain.load_config("detect", changes).augment)
    for _ in range(10):
        moved = augment.random_perspective(sample, [200, 200], settings, rng)
        rows, columns = np.nonzero(moved.image[..., 0] > 200)
        np.testing.assert_allclose(moved.boxes[0], [columns.min(), rows.min(), columns.max(), rows.max()], atol=2)


def test_mosaics_end_at_their_step_wherever_the_loader_starts(tmp_path):
    settings = {"augment.plain_ratio": 0.3}
    whole = batches(written(coco, tmp_path), 10, settings=settings)
    plain = batches(tmp_path, 10, settings={"augment.mosaic": 0.0})
    is_plain = [np.array_equal(a["image"], b["image"]) for a, b in zip(whole, plain, strict=True)]
    assert is_plain == [False] * 7 + [True] * 3
    np.testing.assert_equal(batches(tmp_path, 2, first=8, settings=settings), whole[8:])


def annotation(**changes):
    def spoil(root):
        content = json.loads((path := root / "annotations/instances_val.json").read_text())
        content["annotations"][1] |= changes
        path.write_text(json.dumps(content))

    return spoil


def replaced(name, old, new):
    return lambda root: (root / name).write_text((root / name).read_text().replace(old, new))


def label_line(text):
    return lambda root: write(root / "labels/train/b.txt", f"\n{text}\n")


@pytest.mark.parametrize(
    ("layout", "spoil", "messages"),
    [
        (coco, lambda root: (root / "val/b.png").unlink(), ["images[1]", "no image", "b.png"]),
        (coco, annotation(bbox=[5, 5, -3, 4]), ["annotations[1]", "-3 wide"]),
        (coco, annotation(bbox=[5, 5, 3]), ["annotations[1]"]),
        (coco, annotation(category_id=8), ["annotations[1]", "category_id 8"]),
        (coco, annotation(image_id=8), ["annotations[1]", "image_id 8"]),
        (coco, replaced("annotations/instances_val.json", "cat", "dog"), ["instances_val.json", "'categories'"]),
        (coco, replaced("annotations/instances_val.json", '"cat"', '"dog"'), ["a.png", "unknown category 'dog'"]),
        (coco, replaced("annotations/instances_train.json", "}]", "}"), ["instances_train.json", "JSON"]),
        (coco, lambda root: (root / "annotations/instances_train.json").unlink(), ["no split 'train'", "YOLO"]),
        (coco, replaced("annotations/instances_val.json", '"height": 90', '"height": 50'), ["b.png", "for 50x50"]),
        (coco, replaced("annotations/instances_train.json", '"bbox"', '"area": 0, "bbox"'), ["no boxes to train on"]),
        (yolo, lambda root: (root / "images/val/a.jpg").touch(), ["a.jpg", "a.png"]),
        (voc, lambda root: (root / "JPEGImages/b.png").unlink(), ["no image 'b'"]),
        (voc, replaced("Annotations/a.xml", "<xmax>65", "<xmax>6"), ["a.xml, object 2", "-34 wide"]),
        (voc, replaced("Annotations/a.xml", "<xmax>65</xmax>", ""), ["a.xml, object 2", "xmax"]),
        (voc, replaced("Annotations/a.xml", "</annotation>", ""), ["a.xml"]),
        (yolo, lambda root: (root / "images/train/b.png").unlink(), ["no image for", "b.txt"]),
        (yolo, label_line("0 0,5 0,5 0,1 0,1"), ["b.txt, line 2"]),
        (yolo, label_line("0 0.5 0.5 0.1 0.1 0.9"), ["b.txt, line 2"]),
        (yolo, label_line("0 0.5 0.5 -0.1 0.1"), ["b.txt, line 2", "negative"]),
        (yolo, label_line("0 25 30 10 10"), ["b.txt, line 2", "pixels"]),
        (yolo, label_line("3 0.5 0.5 0.1 0.1"), ["b.txt, line 2", "class 3"]),
    ],
)
def test_bad_labels_are_named_before_training(tmp_path, capsys, layout, spoil, messages):
    spoil(written(layout, tmp_path / "data"))
    assert main(["--config=detect:smoke", f"--config.data.root={tmp_path}/data", f"--workdir={tmp_path}/run"]) == 2
    error = capsys.readouterr().err
    assert [message for message in messages if message not in error] == []
    assert not (tmp_path / "run/config.json").exists()
