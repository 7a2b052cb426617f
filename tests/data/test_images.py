"""Images as cameras, microscopes and editors save them: their depth, pages, orientation and order."""

import struct
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from jaxtrain.data.clip import open_clip
from jaxtrain.data.images import image_size, list_frames, read_frame
from jaxtrain.data.masks import MaskReader
from jaxtrain.errors import UsageError
from tests.support import CASES

DEEP = CASES / "deep-tiff"
# Every level occurs, and no flip or turn of a frame equals it.
CLIP = np.random.default_rng(0).permutation(np.arange(12 * 16 * 24) % 256).reshape(12, 16, 24).astype(np.uint8)


def frames_of(path):
    return np.array(list(open_clip(path).frames()))


@pytest.mark.parametrize("name", ["big_endian16", "float32", "twelve_bit"])
def test_a_deep_clip_keeps_its_contrast(name):
    stored = np.array([Image.open(file) for file in sorted((DEEP / name).iterdir())], float)
    frames = frames_of(DEEP / name)[..., 0]
    assert len(np.unique(frames)) == len(np.unique(stored)) >= 50
    assert np.corrcoef(frames.ravel(), stored.ravel())[0, 1] > 0.9999
    assert abs(frames.astype(int) - frames_of(DEEP / "big_endian16")[..., 0]).max() <= 1


def test_a_value_is_equally_bright_throughout_a_clip(tmp_path):
    for time, top in enumerate((200, 4095)):
        Image.fromarray(np.array([[0, 160, top]], np.uint16)).save(tmp_path / f"{time}.png")
    assert frames_of(tmp_path)[:, 0, :, 0].tolist() == [[0, 10, 12], [0, 10, 255]]


@pytest.mark.parametrize("values", [np.uint16([30_000, 30_100, 30_400]), np.float32([-20, -10, 20])])
def test_narrow_and_negative_values_are_stretched(tmp_path, values):
    Image.fromarray(values[None]).save(tmp_path / "thermal.tif")
    assert read_frame(tmp_path / "thermal.tif", "L").tolist() == [[0, 64, 255]]


def test_twelve_bit_colour_keeps_its_levels(tmp_path):
    colours = np.moveaxis(CLIP[:3], 0, -1)
    cv2.imwrite(str(tmp_path / "a.png"), colours[..., ::-1].astype(np.uint16) << 4)
    np.testing.assert_array_equal(read_frame(tmp_path / "a.png"), colours)


def test_values_that_are_not_finite_are_refused(tmp_path):
    Image.fromarray(np.float32([[0, np.nan]])).save(tmp_path / "a.tif")
    with pytest.raises(UsageError, match=r"a.tif has values that are not finite"):
        read_frame(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["mask_int32", "mask_big_endian"])
def test_a_deep_mask_keeps_its_ids(name):
    labels = MaskReader()(DEEP / f"{name}.tif")
    np.testing.assert_array_equal(labels, Image.open(DEEP / f"{name}.tif"))
    assert labels.any()


@pytest.mark.parametrize("file", sorted(DEEP.glob("mask_*_ids*.tif")), ids=lambda file: file.name)
def test_ids_above_254_are_refused_by_name(file):
    with pytest.raises(UsageError, match=rf"{file.name} holds the values 300, 400"):
        MaskReader()(file)


def test_ids_that_share_a_palette_colour_stay_apart(tmp_path):
    labels = np.arange(3, dtype=np.uint8).repeat(4)[None].repeat(4, 0)
    image = Image.fromarray(labels)
    image.putpalette([0, 0, 0, 9, 200, 9, 9, 200, 9])
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(MaskReader()(tmp_path / "a.png"), labels)


@pytest.mark.parametrize("name", ["stack.tif", "anim.webp"])
def test_every_page_is_a_frame(name):
    frames = frames_of(CASES / "tiff-stack" / name)
    assert len(frames) == len({frame.tobytes() for frame in frames}) == 8


def test_pages_among_frames_or_as_a_mask_are_refused():
    with pytest.raises(UsageError, match=r"stack.tif has 8 pages"):
        open_clip(CASES / "tiff-stack/folder")
    with pytest.raises(UsageError, match=r"stack.tif has 8 pages"):
        MaskReader()(CASES / "tiff-stack/stack.tif")


def test_a_cameras_second_picture_is_no_page(tmp_path):
    Image.new("RGB", (8, 6)).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (4, 3))])
    assert frames_of(tmp_path).shape == (1, 6, 8, 3)


def test_decimal_names_are_in_time_order():
    stems = [file.stem for file in list_frames(CASES / "decimal-names/frames")]
    assert stems == ["t0.0", "t0.25", "t0.5", "t0.75", "t1.0", "t1.25"]


def test_a_counter_after_a_dot_is_no_fraction_and_a_doubt_is_refused(tmp_path):
    for name in ("1.8", "1.9", "1.11"):
        (tmp_path / f"{name}.png").touch()
    with pytest.raises(UsageError, match=r"1.9.png come before 1.11.png"):
        list_frames(tmp_path)
    (tmp_path / "1.10.png").touch()
    assert [file.stem for file in list_frames(tmp_path)] == ["1.8", "1.9", "1.10", "1.11"]


FORMS = {
    "L": Image.fromarray,
    "RGB": lambda x: Image.fromarray(x).convert("RGB"),
    "RGBA": lambda x: Image.fromarray(x).convert("RGBA"),
    "LA": lambda x: Image.fromarray(x).convert("LA"),
    "P": lambda x: Image.fromarray(x).convert("P"),
    "CMYK": lambda x: Image.fromarray(x).convert("CMYK"),
    "10 bits": lambda x: Image.fromarray(x.astype(np.uint16) << 2),
    "12 bits": lambda x: Image.fromarray(x.astype(np.uint16) << 4),
    "16 bits": lambda x: Image.fromarray(x.astype(np.uint16) * 257),
    "big-endian": lambda x: Image.fromarray((x.astype(np.uint16) * 257).astype(">u2")),
    "int32": lambda x: Image.fromarray(x.astype(np.int32) << 6),
    "float": lambda x: Image.fromarray(x / np.float32(255)),
}
FORMS_BY_SUFFIX = {
    "tif": list(FORMS),
    "png": [form for form in FORMS if form not in ("CMYK", "int32", "float")],
    "webp": ["L", "RGB", "RGBA"],
}
NAMINGS = [str, "{:05d}".format, "IMG_{}".format, lambda time: f"t{time / 4}s", lambda time: f"clip ({time + 1})"]
# For each EXIF orientation: whether the stored image is transposed, and the steps along the upright rows and columns.
ORIENTATIONS = dict(
    enumerate([(0, 1, 1), (0, 1, -1), (0, -1, -1), (0, -1, 1), (1, 1, 1), (1, 1, -1), (1, -1, -1), (1, -1, 1)], 1)
)


def stored_as(orientation):
    transposed, row_step, column_step = ORIENTATIONS[orientation]
    flipped = CLIP[:, ::row_step, ::column_step]
    return np.ascontiguousarray(flipped.swapaxes(1, 2) if transposed else flipped)


@settings(max_examples=200)
@given(st.sampled_from(list(FORMS_BY_SUFFIX)), st.integers(1, 8), st.sampled_from([None, *NAMINGS]), st.data())
def test_a_clip_is_the_same_in_every_form_of_image(tmp_path_factory, suffix, orientation, naming, data):
    form = data.draw(st.sampled_from(FORMS_BY_SUFFIX[suffix]))
    assume(naming or suffix != "png" or form in FORMS_BY_SUFFIX["webp"])  # Pillow animates only 8 bits faithfully.
    images = [FORMS[form](frame) for frame in stored_as(orientation)]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path_factory.mktemp("clip")
    if naming:
        for time, image in enumerate(images):
            image.save(path / f"{naming(time)}.{suffix}", exif=exif, lossless=True)
        assert image_size(next(path.iterdir())) == CLIP.shape[1:]
    else:
        path /= f"pages.{suffix}"
        images[0].save(path, save_all=True, append_images=images[1:], exif=exif, lossless=True)
    np.testing.assert_array_equal(frames_of(path), CLIP[..., None].repeat(3, -1))


@given(st.integers(1, 8), st.sampled_from(["mov", "mp4"]), st.sampled_from([("png", "rgb24"), ("libx264rgb", "rgb24")]))
def test_a_clip_is_the_same_under_every_display_matrix(tmp_path_factory, orientation, suffix, codec):
    path = tmp_path_factory.mktemp("clip") / f"clip.{suffix}"
    write_losslessly(path, stored_as(orientation), *codec)
    transposed, row_step, column_step = ORIENTATIONS[orientation]
    set_display_matrix(path, *((0, row_step, column_step, 0) if transposed else (column_step, 0, 0, row_step)))
    np.testing.assert_array_equal(frames_of(path)[..., 1], CLIP)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.mkv", "ffv1", "gray16le"), ("a.avi", "ffv1", "gray"), ("a.mov", "png", "gray16be"), ("a.mkv", "ffv1", "bgra")],
)
def test_a_clip_is_the_same_in_every_container(tmp_path, name, codec, pixels):
    write_losslessly(tmp_path / name, CLIP, codec, pixels)
    assert abs(frames_of(tmp_path / name)[..., 1].astype(int) - CLIP).max() <= 1


def test_a_slanted_display_matrix_is_refused(tmp_path):
    write_losslessly(tmp_path / "a.mov", CLIP, "png", "rgb24")
    set_display_matrix(tmp_path / "a.mov", 1, 1, -1, 1)
    with pytest.raises(UsageError, match=r"a.mov turns it by -45°"):
        open_clip(tmp_path / "a.mov")


def write_losslessly(path: Path, frames, codec, pixels):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 24, {"qp": "0"} if "264" in codec else {})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:], pixels
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame[..., None].repeat(3, -1), "rgb24")))
        container.mux(stream.encode())


def set_display_matrix(path, *matrix):
    def packed(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    head, header, track = path.read_bytes().partition(b"tkhd")
    path.write_bytes(head + header + track.replace(packed(1, 0, 0, 1), packed(*matrix), 1))
