"""Labelled images in each layout, as users really save them."""

import csv
import re
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxtrain
from jaxtrain.data.images import write_picture
from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.data.tables import unescape_cell, write_table
from jaxtrain.data.tfds import import_tfds
from jaxtrain.engine.build import build
from jaxtrain.errors import NothingToScore
from tests.support import CASES

CLEAN = "a.png,cat\nb.png,dog\nc.png,cat\n"


@pytest.fixture
def root(tmp_path):
    for shade, name in enumerate("abc"):
        write_picture(tmp_path / f"{name}.png", np.full((20, 30, 3), shade, np.uint8))
    return tmp_path


def opened(root, text=None, split="train", **settings):
    if text is not None:
        (root / "train.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    overrides = {f"data.{key}": value for key, value in {"root": str(root), "size": 8, **settings}.items()}
    data = build(jaxtrain.load_config("classify", overrides))[1].data
    return data.classes, LabelledImages.of_split(data, split)


def shades(images):
    return next(images.batches(9))["image"][:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("\n", ",,\n"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n,\n" + CLEAN.replace("\n", "\n\n"),
        "file,label\n" + CLEAN,
        "\ufeffMy pets, 2026\r\n\r\nslide_id;label\r\n" + CLEAN.replace(".png,", ";"),
        "sep=;\n" + re.sub(r"([^,\n]+)", r'"\1"', CLEAN).replace(",", ";"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(root, text):
    classes, images = opened(root, text)
    assert (classes, images.targets.tolist(), shades(images)) == (["cat", "dog"], [0, 1, 0], [0, 1, 2])


@pytest.mark.parametrize(
    ("text", "settings", "classes", "targets"),
    [
        ("a,cat|dog\nb,\nc,dog\n", {"kind": "multilabel"}, ["cat", "dog"], [[1, 1], [0, 0], [0, 1]]),
        ("id,cat,dog\na,1,1\nb,0,0\nc,0,1\n", {"kind": "multilabel"}, ["cat", "dog"], [[1, 1], [0, 0], [0, 1]]),
        ("id,cat,dog\na,1,\nb,,\nc,,1\n", {"kind": "multilabel"}, ["cat", "dog"], [[1, 0], [0, 0], [0, 1]]),
        ("id;age\na;1,5\nb;-2\nc;3e1\n", {"kind": "regression"}, ["age"], [[1.5], [-2], [30]]),
        ("id,age\n,years\na,1.234\n", {"kind": "regression"}, ["age"], [[np.float32(1.234)]]),
        ("id,y,x\na,1,2\n", {"kind": "regression", "classes": ["x", "y"]}, ["x", "y"], [[2, 1]]),
        ("id,note,sick\na,x,1\nb,,0\n", {"kind": "binary", "label_columns": ["sick"]}, ["0", "1"], [1, 0]),
        ("a,Zo\u00eb\nb,Zoe\u0308\nc,Al\n", {}, ["Al", "Zo\u00eb"], [1, 1, 0]),
        ("a,10\nb,9\n", {}, ["9", "10"], [1, 0]),
    ],
)
def test_each_kind_of_target(root, text, settings, classes, targets):
    detected_classes, images = opened(root, text, **settings)
    assert (detected_classes, images.targets.tolist()) == (classes, targets)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("file,label\n\n" + CLEAN + "d.png,cat\n", {}, "row 6: there is no image 'd.png'"),
        ("z,cat\n" + CLEAN, {}, "row 1: there is no image 'z'"),
        (CLEAN, {"classes": ["cat", "dig"]}, "row 2: Unknown label 'dog'"),
        (CLEAN + "a.png,Cat\n", {}, "elsewhere spelled"),
        (CLEAN + "a.png,\n", {}, "row 4 has 0 labels"),
        (CLEAN + "a.png,cat,old\n", {}, "row 4 has 2 labels"),
        ("a,1\nb,nan\n", {"kind": "regression"}, "row 2: expected 1 number"),
        ("a;1,234\nb;7\n", {"kind": "regression"}, "row 1: '1,234' may mark thousands"),
        ("a;1.234\nb;7,5\n", {"kind": "regression"}, "row 1: '1.234' may mark thousands"),
        (CLEAN + "a.png,cow\n", {"kind": "binary"}, "binary cannot go with the 3 data.classes"),
        (CLEAN.encode("utf-16"), {}, "as UTF-8 text"),
        ("", {}, "has no row"),
        (CLEAN, {"test_transforms": ["blur"]}, "Unknown transform in data.test_transforms 'blur'"),
        (CLEAN, {"test_transforms": ["centre_crop=3"]}, "cannot take"),
        (CLEAN, {"test_transforms": ["resize"]}, "leaves a.png at 8, 12 pixels"),
    ],
)
def test_a_mistake_is_named(root, text, settings, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        shades(opened(root, text, **settings)[1])


@pytest.mark.parametrize("folder", ["train", ""])
def test_class_folders_with_or_without_splits(tmp_path, folder):
    for shade, name in enumerate(["cat/2.png", "cat/10.BMP", "dog/1.png", "dog/.hidden.png"]):
        write_picture(tmp_path / folder / name, np.full((9, 9, 3), shade, np.uint8))
    classes, images = opened(tmp_path)
    assert (classes, images.targets.tolist(), shades(images)) == (["cat", "dog"], [0, 0, 1], [0, 1, 2])
    with pytest.raises(NothingToScore, match=r"data.split=test"):
        opened(tmp_path, split="test")


def test_a_tfds_data_set(tmp_path):
    tfds = import_tfds()

    class Pets(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION, name = tfds.core.Version("1.0.0"), "pets"

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["dog", "cat"])}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for shade, label in enumerate(["cat", "dog", "cat"]):
                Image.new("RGB", (9, 9), (shade,) * 3).save(file := BytesIO(), "png")
                yield shade, {"image": BytesIO(file.getvalue()), "label": label}

    builder = Pets(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    classes, images = opened(builder.data_path)
    assert (classes, images.targets.tolist(), shades(images)) == (["dog", "cat"], [1, 0, 1], [0, 1, 2])


def test_what_comes_before_the_cache_is_read_once(root):
    images = opened(root, CLEAN, test_transforms=["resize", "cache", "centre_crop"])[1]
    before = shades(images)
    (root / "a.png").unlink()
    assert shades(images) == before


@given(st.lists(st.text("=+-@'\t\r\n\",; aé1", min_size=1), min_size=1))
def test_written_text_comes_back_and_is_never_a_formula(tmp_path_factory, names):
    write_table(path := tmp_path_factory.mktemp("table") / "out.csv", [[name, -1.5] for name in names])
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    assert [[unescape_cell(name), number] for name, number in rows] == [[name, "-1.5"] for name in names]
    assert not any(name.lstrip(" ").startswith(tuple("=+-@\t\r")) for name, _ in rows)


@pytest.mark.parametrize(("case", "separator"), [("spaces", "a space"), ("commas", "a comma")])
def test_another_label_separator_is_named(case, separator):
    with pytest.raises(jaxtrain.UsageError, match=f"row 4: .* with {separator} as the separator"):
        opened(CASES / "multilabel-csv" / case, kind="multilabel")


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("image\na.png\nb.png\n", "regression", "label column is missing"),
        ("image,label,fold\na.png,cat,x\nb.png,dog,y\n", "multilabel", "has the columns label, fold"),
        ("a.png,cat\na.png,dog\nb.png,cat|dog\n", "multilabel", "gives a.png other labels"),
    ],
)
def test_a_table_that_would_be_read_in_part_is_refused(root, text, kind, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        opened(root, text, kind=kind)
