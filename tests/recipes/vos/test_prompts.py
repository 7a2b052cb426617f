"""Reading prompts from flags and files."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from jaxtrain import PromptFlags, UsageError, load_config
from jaxtrain.data.clip import open_clip
from jaxtrain.data.masks import write_mask
from jaxtrain.recipes.vos.points import checked_points
from jaxtrain.recipes.vos.prompts.gather import gather_prompts
from jaxtrain.recipes.vos.prompts.prompt import track_arguments

SIZE = (30, 40)
MASK_SETTINGS = load_config("vos").data.masks


@pytest.fixture(autouse=True)
def _work_beside_four_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("frames").mkdir()
    for time in range(4):
        Image.new("RGB", SIZE[::-1]).save(f"frames/{time:05d}.png")


def block(top, left, height, width):
    mask = np.zeros(SIZE, bool)
    mask[top : top + height, left : left + width] = True
    return mask


def gather(mask=None, **flags):
    return gather_prompts(mask, PromptFlags(**flags), open_clip(Path("frames")), MASK_SETTINGS)


def from_json(content):
    Path("prompts.json").write_text(json.dumps(content))
    return gather(file=Path("prompts.json"))


def summary(prompts):
    """Returns (time, id, box, clicks, negative clicks) of each prompt, in plain lists."""
    rows = [[x.time, x.id, x.box, x.points, x.negative_points] for x in prompts]
    return json.loads(json.dumps(rows))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"points": ["5,6", "7, 8", "1,2,negative"]}, [[0, 1, None, [[5, 6], [7, 8]], [[1, 2]]]]),
        ({"boxes": ["1,2,9,8", "[3, 4, 20.5, 9]"]}, [[0, 1, [1, 2, 9, 8], [], []], [0, 2, [3, 4, 20.5, 9], [], []]]),
        ({"boxes": ["1,2,9,8"], "points": ["3,3,negative"]}, [[0, 1, [1, 2, 9, 8], [], [[3, 3]]]]),
        ({"points": ["5,6,id=1", "1,1"]}, [[0, 1, None, [[5, 6]], []], [0, 2, None, [[1, 1]], []]]),
        ({"points": ["5,6,id=7,frame=2", "1,1"]}, [[0, 1, None, [[1, 1]], []], [2, 7, None, [[5, 6]], []]]),
        ({"points": ["5,6", "1,1,negative,frame=00003"]}, [[0, 1, None, [[5, 6]], []], [3, 1, None, [], [[1, 1]]]]),
    ],
)
def test_flags(flags, expected):
    assert summary(gather(**flags)) == expected


def test_a_click_beside_a_mask_is_another_object():
    write_mask(Path("first.png"), block(2, 2, 9, 9).astype(np.uint8))
    assert [prompt.id for prompt in gather(Path("first.png"), points=["30,20"])] == [1, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"points": ["40,5"]}, "--point=40,5: The click at 40,5 lies outside the frame of 40x30"),
        ({"points": ["-1,5"]}, "outside the frame"),
        ({"points": ["nan,5"]}, "must be 2 numbers"),
        ({"points": ["5"]}, "Write --point=X,Y"),
        ({"points": ["5,5,0"]}, "Write --point=X,Y"),
        ({"points": ["5,5,negative"]}, "only negative clicks"),
        ({"points": ["5,5,frame=4"]}, "go from 00000 to 00003"),
        ({"points": ["5,5,id=255"]}, "from 1 to 254"),
        ({"boxes": ["20,20,10,5"]}, "is empty .* not its width and height"),
        ({"boxes": ["0.1,0.1,0.9,0.9"]}, "in pixels"),
        ({"boxes": ["50,5,60,9"]}, "is empty"),
        ({"boxes": ["1,1,9,9,id=1", "2,2,9,9,id=1"]}, "two boxes"),
        ({"boxes": ["1,1,9,9", "2,2,9,9"], "points": ["3,3"]}, "any of the boxes"),
        ({"points": ["5,5"], "absent": "1:2"}, "no prompt shows it"),
        ({"points": ["5,5"], "absent": "0:1"}, "Keep one"),
        ({"points": ["5,5"], "absent": "2"}, "such as 00000:1"),
    ],
)
def test_bad_flags_name_their_cause(flags, message):
    with pytest.raises(UsageError, match=message):
        gather(**flags)


@given(st.lists(st.floats(-100, 100), min_size=4, max_size=4))
def test_a_box_is_refused_or_lies_in_the_frame(box):
    try:
        rows = checked_points(1, box, [(1, 2)], [], SIZE, stands_alone=True)
    except UsageError:
        assert min(box[2], 40) - max(box[0], 0) < 1 or min(box[3], 30) - max(box[1], 0) < 1 or max(box) <= 1
    else:
        (left, top, _), (right, bottom, _), _ = rows
        assert 0 <= left < right <= 40
        assert 0 <= top < bottom <= 30
        assert rows[:, 2].tolist() == [2, 3, 1]


def test_our_own_file():
    Image.fromarray(block(2, 3, 5, 6)).save("cat.png")
    prompts = from_json(
        [
            {"id": 3, "box": [1, 2, 9, 8], "negative_points": [[4, 4]]},
            {"id": 5, "frame": "00001", "mask": "cat.png"},
            {"id": 3, "frame": 2, "absent": True},
        ]
    )
    assert summary(prompts) == [[0, 3, [1, 2, 9, 8], [], [[4, 4]]], [1, 5, None, [], []], [2, 3, None, [], []]]
    np.testing.assert_array_equal(prompts[1].mask(), block(2, 3, 5, 6))
    assert prompts[2].absent


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"point": [[1, 2]]}], "prompt 1.*'point'.*points"),
        ([{"points": [1, 2]}], "must be 2 numbers"),
        ([{"points": [["1", "2"]]}], "must be 2 numbers"),
        ([{"points": [[1, 2]], "frame": 9}], "go from 00000 to 00003"),
        ([{"points": [[1, 2]], "id": "cat"}], "id must be a whole number"),
        ([{"points": [[1, 2]], "id": 1}, {"points": [[3, 4]]}], "prompt 2 has no id"),
        ([{"id": 1}], "has no mask, box or click"),
        ([{"mask": "absent.png"}], "absent.png"),
        ([{"mask": "frames/00003.png"}], "lies among the frames"),
        ([[1, 2]], "object in braces"),
        ([], "holds no prompt"),
        ({"shapes": [{}]}, "not in LabelMe's format"),
        ({"annotations": [{"image_id": 1}], "images": []}, "not in COCO's format"),
    ],
)
def test_bad_files_name_their_cause(content, message):
    with pytest.raises(UsageError, match=message):
        from_json(content)


def labelme(time, *shapes, size=SIZE):
    return {
        "shapes": [{"group_id": None, "flags": {}, "mask": None} | shape for shape in shapes],
        "imagePath": f"..\\frames\\{time:05d}.png",
        "imageHeight": size[0],
        "imageWidth": size[1],
    }


def test_labelme_objects_keep_their_identity_across_files():
    Image.fromarray(block(0, 0, 3, 4)[:3, :4]).save(png := io.BytesIO(), "png")
    square = {"label": "cat", "shape_type": "polygon", "points": [[2, 3], [8, 3], [8, 9], [2, 9]]}
    box = {"label": "dog", "shape_type": "rectangle", "points": [[30, 20], [10, 5]]}
    click = {"label": "dog", "shape_type": "point", "points": [[12, 6]], "flags": {"negative": True}}
    painted = {"label": "cat", "shape_type": "mask", "points": [[5, 6], [8, 8]]}
    painted["mask"] = base64.b64encode(png.getvalue()).decode()
    Path("labels").mkdir()
    Path("labels/00000.json").write_text(json.dumps(labelme(0, square, box)))
    Path("labels/00002.json").write_text(json.dumps(labelme(2, click, painted)))
    prompts = gather(file=Path("labels"))
    expected = [
        [0, 1, None, [], []],
        [0, 2, [10, 5, 30, 20], [], []],
        [2, 1, None, [], []],
        [2, 2, None, [], [[12, 6]]],
    ]
    assert summary(prompts) == expected
    np.testing.assert_array_equal(prompts[0].mask(), block(3, 2, 7, 7))
    np.testing.assert_array_equal(prompts[2].mask(), block(6, 5, 3, 4))


def test_labels_of_a_resized_frame_are_refused():
    with pytest.raises(UsageError, match="labelled on an image of 80x60"):
        from_json(labelme(0, {"label": "a", "shape_type": "point", "points": [[1, 1]]}, size=(60, 80)))


def coco(*annotations):
    images = [{"id": 10 + time, "file_name": f"clip/{time:05d}.png", "height": 30, "width": 40} for time in range(4)]
    return {"images": images, "annotations": [{"image_id": 11, "category_id": 1} | entry for entry in annotations]}


def test_coco_polygons_both_kinds_of_rle_and_boxes():
    compressed = coco_mask.encode(np.asfortranarray(block(4, 5, 6, 7)))
    prompts = from_json(
        coco(
            {"segmentation": [[2, 3, 8, 3, 8, 9, 2, 9]]},
            {"segmentation": {"size": SIZE, "counts": compressed["counts"].decode()}},
            {"segmentation": {"size": SIZE, "counts": [30, 60, 1110]}},
            {"segmentation": [], "bbox": [1, 2, 10, 20]},
        )
    )
    assert [(prompt.time, prompt.id) for prompt in prompts] == [(1, 1), (1, 2), (1, 3), (1, 4)]
    for prompt, mask in zip(prompts, [block(3, 2, 6, 6), block(4, 5, 6, 7), block(0, 1, 30, 2)], strict=False):
        np.testing.assert_array_equal(prompt.mask(), mask)
    assert prompts[3].box == (1, 2, 11, 22)


def test_coco_objects_on_several_frames_need_an_identity():
    entries = [{"bbox": [1, 2, 5, 5], "image_id": image} for image in (10, 10, 12)]
    with pytest.raises(UsageError, match="track_id"):
        from_json(coco(*entries))
    tracked = [entry | {"attributes": {"track_id": track}} for entry, track in zip(entries, (0, 1, 1), strict=True)]
    assert [(prompt.time, prompt.id) for prompt in from_json(coco(*tracked))] == [(0, 1), (0, 2), (2, 2)]


def test_the_smaller_of_two_overlapping_objects_lies_on_top():
    small, large = [[4, 4, 8, 4, 8, 8, 4, 8]], [[0, 0, 20, 0, 20, 20, 0, 20]]
    mask = track_arguments(from_json(coco({"segmentation": small}, {"segmentation": large})), SIZE)["mask"]
    np.testing.assert_array_equal(mask, 2 * block(0, 0, 20, 20) - block(4, 4, 4, 4))


@pytest.mark.parametrize(
    "content",
    [
        [{"frame": 1, "box": [1, 2, 9, 8]}],
        labelme(1, {"label": "dog", "shape_type": "point", "points": [[1, 1]]}, {"label": "_background_"}),
        coco({"bbox": [1, 2, 5, 5]}),
    ],
)
def test_an_object_that_a_file_gives_no_id_is_not_one_of_the_mask(content):
    write_mask(Path("first.png"), block(2, 2, 9, 9).astype(np.uint8))
    Path("prompts.json").write_text(json.dumps(content))
    assert [prompt.id for prompt in gather(Path("first.png"), file=Path("prompts.json"))] == [1, 2]


def test_an_untracked_coco_shape_leaves_the_tracks_apart():
    entries = [{"track_id": 0, "image_id": 10}, {"track_id": 1, "image_id": 13}, {"category_id": 2}]
    prompts = from_json(coco(*({"bbox": [1, 2, 5, 5]} | entry for entry in entries)))
    assert [(prompt.time, prompt.id) for prompt in prompts] == [(0, 1), (1, 3), (3, 2)]


def test_cvat_counts_frames_from_0_whatever_their_names():
    Path("frames/00000.png").rename("frames/00004.png")
    content = coco({"bbox": [1, 2, 5, 5]})
    content["images"][1]["file_name"] = "frame_000003.PNG"
    assert from_json(content)[0].time == 3


def test_a_mask_numbered_past_the_last_frame_is_refused():
    write_mask(Path("00052.png"), block(2, 2, 9, 9).astype(np.uint8))
    with pytest.raises(UsageError, match="go from 00000 to 00003"):
        gather(Path("00052.png"))
