"""Box annotations as other tools write them: what their keys say is followed, or they are refused."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from jaxtrain import UsageError, load_config
from jaxtrain.data.boxes.listing import list_split
from tests.support import CASES

DESCRIBED = CASES / "data-yaml-paths"


def listed(root, split="train"):
    return list_split(load_config("detect:smoke", {"data.root": str(root), "data.val_share": 0.0}).data, split)


def stems(root, split):
    images = listed(root, split).images
    assert all(image.boxes for image in images)
    return sorted(image.file.stem for image in images)


@pytest.mark.parametrize("file", ["", "data.yaml"])
@pytest.mark.parametrize(
    ("case", "train", "val"),
    [
        ("two_dirs", ["extra0", "extra1", "train0", "train1"], ["test0", "test1"]),
        ("lists", ["0", "1", "2"], ["3"]),
        ("one_dir_listed", ["0", "1"], ["2", "3"]),
    ],
)
def test_data_yaml_says_where_the_splits_are(case, train, val, file):
    assert (stems(DESCRIBED / case / file, "train"), stems(DESCRIBED / case / file, "val")) == (train, val)


@pytest.mark.parametrize("path", ["../set", "{}/set"])
def test_path_in_data_yaml_is_followed(tmp_path, path):
    shutil.copytree(DESCRIBED / "two_dirs", tmp_path / "set")
    file = tmp_path / "configs" / "mine.yml"
    file.parent.mkdir()
    file.write_text(f"path: {path.format(tmp_path)}\ntrain: images/val\nval: images/gone\nnames:\n  0: box\n")
    assert stems(file, "train") == ["val0", "val1"]
    with pytest.raises(UsageError, match=r"mine.yml, `val` names 'images/gone'"):
        listed(file, "val")


def test_data_yaml_needs_no_names_but_must_not_be_empty(tmp_path):
    root = shutil.copytree(DESCRIBED / "two_dirs", tmp_path / "set")
    (root / "data.yaml").write_text("train: images/extra")
    assert stems(root, "train") == ["extra0", "extra1"]
    (root / "data.yaml").write_text("")
    with pytest.raises(UsageError, match=r"data.yaml gives no `names`"):
        listed(root)


def test_labels_beside_their_images_are_read():
    assert stems(CASES / "yolo-labels-not-found/beside", "val") == ["val0", "val1", "val2"]


def test_a_missing_label_folder_is_named():
    with pytest.raises(UsageError, match=r"in the folder .*labels/val\. There are no images for .*labels/valid"):
        listed(CASES / "yolo-labels-not-found/val_misnamed", "val")


def test_label_files_without_an_image_are_counted_and_named(tmp_path):
    root = shutil.copytree(DESCRIBED / "two_dirs", tmp_path / "set")
    (root / "images/train/train1.jpg").unlink()
    with pytest.raises(UsageError, match=r"no image for 1 of the label files: .*train1.txt"):
        listed(root)


@pytest.mark.parametrize("case", ["conf", "conf_id"])
def test_extra_columns_are_refused_by_line(case):
    with pytest.raises(UsageError, match=r"a.txt, line 1: .* confidence or a track id"):
        listed(CASES / "yolo-extra-columns" / case)


def test_an_unknown_encoding_has_a_remedy():
    with pytest.raises(UsageError, match=r"a.xml.* Save it as UTF-8"):
        listed(CASES / "voc-encoding/gb2312")
    assert list(listed(CASES / "voc-encoding/utf8").categories.values()) == ["箱"]
    assert len(listed(CASES / "voc-encoding/zero_size").images[0].boxes) == 1


def test_a_box_that_cvat_has_rotated_is_refused(tmp_path):
    root = shutil.copytree(CASES / "voc-encoding/zero_size", tmp_path / "set")
    rotation = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes></object>"
    (root / "train/a.xml").write_text((root / "train/a.xml").read_text().replace("</object>", rotation))
    with pytest.raises(UsageError, match=r"a.xml.* rotated by 30.0°"):
        listed(root)


def test_labelmes_shapes_give_their_boxes(tmp_path):
    Image.new("RGB", (64, 48)).save(tmp_path / "a.png")
    shapes = [
        {"label": "dog", "shape_type": "rectangle", "points": [[30, 20], [10, 5]]},
        {"label": "cat", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "cat", "shape_type": "polygon", "points": [[1, 2], [9, 3], [4, 8]]},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes, "imagePath": "a.png"}))
    [image], categories = listed(tmp_path)
    assert [categories[box.category] for box in image.boxes] == ["dog", "cat", "cat"]
    np.testing.assert_equal([box.corners for box in image.boxes], [[10, 5, 30, 20], [15, 15, 25, 25], [1, 2, 9, 8]])
