"""Training data whose frames are in video files."""

from pathlib import Path

import numpy as np
import pytest

from jaxtrain import UsageError, load_config
from jaxtrain.cli import main
from jaxtrain.data.masks import write_mask
from jaxtrain.data.video_files import VideoFile
from jaxtrain.recipes.vos.data.datasets import training_sets
from tests.recipes.vos.colours import truth, write_clip
from tests.support import assert_workers_agree


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(root="mine"):
    return load_config("vos:smoke", {"data.root": root})


def write_labelled(video="a.mp4", masks="a", times=(0, 2, 5)):
    write_clip(Path("mine", video))
    for time in times:
        write_mask(Path("mine", masks, f"{time}.png"), truth(time))


@pytest.mark.parametrize(("file", "masks"), [("a.mp4", "a"), ("a.mkv", "masks/a"), ("videos/a.mp4", "Annotations/a")])
def test_each_mask_belongs_to_the_frame_of_its_number(file, masks):
    write_labelled(file, masks)
    [video] = training_sets(config().data)[0].videos
    assert list(video.labelled) == [0, 2, 5]
    frames = list(VideoFile(Path("mine", file)))
    for time in (5, 0, 2):
        np.testing.assert_array_equal(video.frame(time), frames[time])
        np.testing.assert_array_equal(video.mask(time), truth(time))


def test_workers_and_packed_data_read_the_same_frames():
    write_labelled()
    assert_workers_agree(config())
    assert main(["--mode=pack", "--config=vos:smoke", "--config.data.root=mine", "--output=packed"]) == 0
    [plain], [packed] = (training_sets(config(root).data)[0].videos for root in ("mine", "packed"))
    np.testing.assert_array_equal(plain.frame(5), packed.frame(5))


def test_masks_that_are_numbered_from_one_are_refused():
    write_labelled(times=range(1, 7))
    with pytest.raises(UsageError, match=r"6.png is named after no frame .* 00000 to 00005"):
        training_sets(config().data)


def test_footage_without_masks_points_to_labelling():
    write_labelled(times=())
    with pytest.raises(UsageError, match="--mode=label"):
        training_sets(config().data)


@pytest.mark.parametrize("preset", ["smoke", "sam2_smoke"])
def test_preview_draws_training_clips(preset):
    write_labelled()
    assert main(["--mode=preview", f"--config=vos:{preset}", "--config.data.root=mine", "--output=out"]) == 0
    assert list(Path("out").glob("clips*"))
