import json

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.data.boxes import listing as boxes
from jaxtrain.data.images import write_picture
from jaxtrain.data.labelled import listing as labelled
from jaxtrain.data.motion.reels import list_source_videos
from jaxtrain.data.splits import hold_out
from jaxtrain.recipes.reader import corpus as questions
from jaxtrain.recipes.speech import corpus as utterances
from jaxtrain.recipes.superres.pairs import list_pairs
from jaxtrain.recipes.track.layouts import listing as tracks

NAMES = st.sets(st.text("abc01", min_size=1, max_size=6), min_size=3, max_size=60)
PICTURE = np.zeros((32, 32, 3), np.uint8)


@given(names=NAMES, added=NAMES, shares=st.sampled_from([(0.15,), (0.1, 0.2), (0, 0.2)]))
def test_more_data_moves_nothing_out_of_training(names, added, shares):
    before, after = hold_out(names, *shares), hold_out(names | added, *shares)
    trained = names.difference(*before)
    assert trained
    assert [bool(part) for part in before] == [bool(share) for share in shares]
    assert sum(map(len, before)) + len(trained) == len(names)
    if len(trained) > 1:  # The last name is kept for training whatever its hash.
        assert trained.isdisjoint(set().union(*after))


def test_the_shares_are_met():
    test, val = hold_out([f"scan{number}.nii" for number in range(10_000)], 0.1, 0.2)
    assert (len(test), len(val)) == (pytest.approx(1000, abs=90), pytest.approx(2000, abs=120))


def write_photos(root, names):
    for name in names:
        write_picture(root / f"{name}.png", PICTURE)


def write_classes(root, names):
    write_photos(root, [f"{'cat' if name[-1] in '02468' else 'dog'}/{name}" for name in names])


def write_coco(root, names):
    write_photos(root / "train", names)
    images = [{"id": id, "file_name": f"{name}.png", "height": 32, "width": 32} for id, name in enumerate(names, 1)]
    labels = [{"id": x["id"], "image_id": x["id"], "category_id": 1, "bbox": [2, 2, 9, 9]} for x in images]
    content = {"images": images, "annotations": labels, "categories": [{"id": 1, "name": "cat"}]}
    (root / "annotations").mkdir(exist_ok=True)
    (root / "annotations/instances_train.json").write_text(json.dumps(content))


def write_manifest(root, names):
    for name in names:
        soundfile.write(root / f"{name}.wav", np.zeros(800), 8000)
    (root / "train.jsonl").write_text("\n".join(json.dumps({"audio": f"{x}.wav", "text": "a"}) for x in names))


def write_squad(root, names):
    articles = [{"title": x, "paragraphs": [{"context": "a", "qas": [{"id": x, "question": "?"}]}]} for x in names]
    (root / "train.json").write_text(json.dumps({"data": articles}))


def tracked_images(config, split):
    return [video.frames[0].file.name for video in tracks.list_split(config, split == "train").videos]


RECIPES = {
    "classify": (write_classes, lambda config, split: labelled.list_split(config.data, split).names),
    "deblur": (write_photos, lambda config, split: [x.name for x in list_source_videos(config.data, split)]),
    "detect": (write_coco, lambda config, split: [x.name for x in boxes.list_split(config.data, split).images]),
    "reader": (write_squad, lambda config, split: [x.id for x in questions.list_split(config.data, split).questions]),
    "speech": (write_manifest, lambda config, split: [x.name for x in utterances.list_split(config.data, split)]),
    "superres": (write_photos, lambda config, split: [x.name for x in list_pairs(config.data, split)]),
    "track": (write_coco, tracked_images),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_without_splits_is_divided_by_name(tmp_path, recipe):
    write, names_in = RECIPES[recipe]
    config, splits = jaxtrain.load_config(recipe, {"data.root": str(tmp_path)}), []
    for first in (10, 0):  # The further names come first in any order.
        write(tmp_path, [f"item{number:02d}" for number in range(first, 60)])
        splits.append([set(names_in(config, split)) for split in ("train", config.data.split)])
    (trained, held_out), (later_trained, later_held_out) = splits
    assert 3 <= len(held_out) <= 20
    assert trained.isdisjoint(held_out)
    assert trained <= later_trained
    assert held_out <= later_held_out


def test_a_class_with_one_image_is_trained_on(tmp_path):
    write_photos(tmp_path, [f"class{number}/0" for number in range(30)] + [f"class0/{number}" for number in range(30)])
    data = jaxtrain.load_config("classify", {"data.root": str(tmp_path)}).data
    assert {name.partition("/")[0] for name in labelled.list_split(data, "test").names} == {"class0"}


@pytest.mark.parametrize("recipe", ["classify", "detect", "speech", "track"])
def test_data_that_was_not_trained_on_is_taken_whole(tmp_path, recipe):
    write, names_in = RECIPES[recipe]
    write(tmp_path, [f"item{number:02d}" for number in range(30)])
    config = jaxtrain.load_config(recipe, {"data.root": str(tmp_path), "data.trained_on": False})
    assert len(names_in(config, config.data.split)) == 30
