"""Masks and frames as people really save them."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from jaxtrain.data.images import image_size, list_frames, read_frame
from jaxtrain.data.masks import BENCHMARK_PALETTE, VISIBLE_PALETTE, VOID, MaskReader, object_ids, write_mask
from jaxtrain.errors import UsageError
from tests.support import real_data

LABELS = cv2.circle(cv2.circle(np.zeros((40, 60), np.uint8), (15, 15), 9, 1, -1), (40, 25), 11, 2, -1)
ONE = np.uint8(LABELS > 0)


def coloured(labels, *colours):
    return Image.fromarray(np.uint8(colours)[labels])


def paletted(indices, *colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).tobytes())
    return image


@pytest.fixture
def read(tmp_path):
    def saved_and_read(image, name="mask.png", size=None, reader=None, **settings):
        image.save(tmp_path / name)
        return (reader or MaskReader(**settings))(tmp_path / name, size)

    return saved_and_read


SPELLINGS = {
    "grey": (Image.fromarray(LABELS), LABELS),
    "grey with gaps": (Image.fromarray(LABELS * 100), LABELS * 100),
    "grey with alpha": (Image.fromarray(LABELS).convert("LA"), LABELS),
    "grey as RGB": (Image.fromarray(LABELS).convert("RGB"), LABELS),
    "16-bit": (Image.fromarray(np.uint16(LABELS)), LABELS),
    "16-bit white": (Image.fromarray(np.uint16(ONE) * 65535), ONE),
    "16-bit 255": (Image.fromarray(np.uint16(ONE) * 255), ONE),
    "1-bit": (Image.fromarray(LABELS > 0), ONE),
    "0/255": (Image.fromarray(ONE * 255), ONE),
    "0/255 as RGBA": (Image.fromarray(ONE * 255).convert("RGBA"), ONE),
    "0/255 as palette": (Image.fromarray(ONE * 255).convert("P"), ONE),
    "void beside an id": (coloured(LABELS, 0, 7, 255), np.uint8([0, 7, VOID])[LABELS]),
    "own palette": (paletted(LABELS, (0, 0, 0), (9, 200, 9), (250, 9, 9)), LABELS),
    "palette without black": (paletted(LABELS, (68, 1, 84), (33, 145, 140), (253, 231, 37)), LABELS),
    "palette with black last": (paletted(np.uint8([2, 0, 1])[LABELS], (128, 0, 0), (0, 128, 0), (0, 0, 0)), LABELS),
    "DAVIS colours": (Image.fromarray(BENCHMARK_PALETTE[LABELS * 3]), LABELS * 3),
    "own colours": (coloured(LABELS, (0, 0, 0), (255, 0, 0), (0, 0, 255)), LABELS),
    "colours on transparent": (coloured(LABELS, (255, 255, 255, 0), (255, 0, 0, 128), (0, 0, 255, 128)), LABELS),
    "black on transparent": (coloured(ONE, (0, 0, 0, 0), (0, 0, 0, 255)), ONE),
    "black and red on transparent": (coloured(LABELS, (0, 0, 0, 0), (255, 0, 0, 255), (0, 0, 0, 255)), LABELS),
    "empty RGB": (Image.new("RGB", (60, 40)), 0 * ONE),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_mask_reads_alike(read, name):
    image, expected = SPELLINGS[name]
    np.testing.assert_array_equal(read(image), expected, strict=True)


def test_a_colour_keeps_its_label_through_a_video(read):
    reader = MaskReader()
    read(coloured(ONE, (0, 0, 0), (0, 0, 255)), reader=reader)
    np.testing.assert_array_equal(
        read(coloured(LABELS, (0, 0, 0), (255, 0, 0), (0, 0, 255)), reader=reader), (3 - LABELS) % 3
    )


@pytest.mark.parametrize("first", [0, 1])
def test_white_keeps_its_label_with_and_without_other_colours(read, first):
    reader, black, white = MaskReader(), (0, 0, 0), (255, 255, 255)
    masks = [coloured(LABELS, black, white, black), coloured(LABELS, black, white, (255, 0, 0))]
    labels = [read(mask, reader=reader)[15, 15] for mask in (masks[first], masks[1 - first])]
    assert labels[0] == labels[1] != VOID


def test_an_editors_palettes_keep_each_colours_label(read):
    reader, black, green = MaskReader(), (0, 0, 0), (0, 255, 0)
    read(paletted(LABELS, black, (255, 0, 0), green), reader=reader)
    assert object_ids(read(paletted(ONE, black, green), reader=reader)) == [2]


def test_the_rule_for_255_holds_through_a_video_and_can_be_overridden(read):
    reader, beside = MaskReader(), coloured(LABELS, 0, 7, 255)
    read(beside, reader=reader)
    assert object_ids(read(Image.fromarray(ONE * 255), reader=reader)) == []
    assert object_ids(read(beside, white="object")) == [7, 254]
    assert object_ids(read(Image.fromarray(ONE * 255), white="void")) == []


SOFT = cv2.GaussianBlur(ONE * 255, (0, 0), 1.2)
SOFT_MASKS = {
    "blurred.png": Image.fromarray(SOFT),
    "halved.png": Image.fromarray(np.uint8([0, 128, 255])[np.digitize(SOFT, [100, 156])]),
    "red.png": Image.fromarray(np.dstack([SOFT, 0 * SOFT, 0 * SOFT])),
    "alpha.png": Image.fromarray(np.dstack([0 * SOFT] * 3 + [SOFT])),
    "palette.png": Image.fromarray(SOFT).convert("P"),
    "noisy.jpg": Image.fromarray(ONE * 255),
}


@pytest.mark.parametrize("name", SOFT_MASKS)
def test_soft_masks_are_refused_until_a_threshold_is_given(read, name):
    with pytest.raises(UsageError, match=rf"{name} has soft edges.*threshold=128"):
        read(SOFT_MASKS[name], name)
    assert np.mean(read(SOFT_MASKS[name], name, threshold=128) == ONE) > 0.98


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.fromarray(np.uint16(LABELS) * 1000), "holds the values 1000, 2000"),
        (coloured(ONE, (255, 255, 255), (255, 0, 0)), "no black or transparent pixel"),
        (paletted(1 - ONE, (255, 0, 0), (255, 255, 255)), "no black or transparent pixel"),
        (Image.fromarray(LABELS[:38]), "has 60x38 pixels, but its frames have 60x40"),
        (Image.new("1", (5000, 4000)), "the limit is 4096x4096"),
    ],
)
def test_ambiguous_or_oversized_masks_are_refused(read, image, message):
    with pytest.raises(UsageError, match=message):
        read(image, size=(40, 60))


def test_a_mask_one_pixel_off_is_fitted_with_a_warning(read, caplog):
    for _ in range(2):
        np.testing.assert_array_equal(read(Image.fromarray(np.pad(LABELS, (0, 1))[:, :59]), size=(40, 60)), LABELS)
    assert caplog.text.count("59x41") == 1


@given(st.lists(st.integers(1, 254), min_size=1, max_size=9))
def test_written_masks_keep_their_ids_and_are_visible(tmp_path_factory, ids):
    path, labels = tmp_path_factory.mktemp("masks") / "mask.png", np.uint8([[0, *ids]])
    write_mask(path, labels)
    np.testing.assert_array_equal(MaskReader()(path), labels)
    assert VISIBLE_PALETTE[ids].max(1).min() >= 64


def test_real_masks():
    assert object_ids(MaskReader()(real_data("DAVIS2016") / "Annotations/480p/bear/00077.png")) == [1]
    tennis = MaskReader()(real_data("DAVIS-first-frame") / "Annotations/480p/tennis/00000.png")
    assert np.unique(tennis).tolist() == [0, 1, 2, VOID]
    palette = Image.open(real_data("DAVIS") / "Annotations/480p/schoolgirls/00000.png").getpalette()
    assert palette[:24] == BENCHMARK_PALETTE[:8].ravel().tolist()


def test_frames_come_in_natural_order_without_stray_files(tmp_path):
    frames = ["кадр 1.png", "Кадр 2.JPG", "кадр 10.jpeg"]
    for name in (*frames, "._кадр 1.png", ".DS_Store", "Thumbs.db"):
        (tmp_path / name).touch()
    assert [path.name for path in list_frames(tmp_path)] == frames
    with pytest.raises(UsageError, match=r"кадр 1.png: it is not an image"):
        read_frame(tmp_path / frames[0])
    (tmp_path / "кадр 1.jpg").touch()
    with pytest.raises(UsageError, match="both frame"):
        list_frames(tmp_path)


def test_frames_read_alike_in_any_mode_and_upright(tmp_path):
    grey, exif = Image.fromarray(SOFT), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for image, settings in (
        (grey, {}),
        (grey.convert("RGBA"), {}),
        (Image.fromarray(np.uint16(SOFT) * 257), {}),
        (grey.transpose(Image.Transpose.ROTATE_90), {"exif": exif}),
    ):
        image.save(tmp_path / "frame.png", **settings)
        np.testing.assert_array_equal(read_frame(tmp_path / "frame.png"), np.dstack([SOFT] * 3))
        assert image_size(tmp_path / "frame.png") == SOFT.shape
