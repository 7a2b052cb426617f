import logging
from itertools import islice

import numpy as np
import pytest

from jaxtrain import UsageError, load_config
from jaxtrain.cli import main
from jaxtrain.data.loader import Loader
from jaxtrain.data.masks import object_ids
from jaxtrain.errors import NothingToScore
from jaxtrain.recipes.vos.data.datasets import held_out_set, training_sets
from jaxtrain.recipes.vos.task import make_task
from tests.recipes.vos.layouts import write_collection, write_davis, write_video
from tests.support import real_data

SMALL = {"data.crop": 65, "data.short_edge": 96}


def config(root, presets="aott", **data):
    return load_config(f"vos:{presets}", SMALL | {"data.root": str(root)} | {f"data.{k}": v for k, v in data.items()})


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("stage", "entries"), {"pre": 4, "ytb": 1, "pre_ytb": 1, "pre_dav": 10, "pre_ytb_dav": 11}.items()
)
def test_each_stage_reads_its_sets_and_packed_data_gives_identical_batches(collection, tmp_path, stage, entries):
    flags = [f"--config=vos:{stage}", f"--config.data.root={collection}", f"--output={tmp_path}/packed"]
    assert main(["--mode=pack", *flags]) == 0
    sources = [make_task(config(root, stage)).source() for root in (collection, tmp_path / "packed")]
    assert [len(source) for source in sources] == [entries] * 2
    first, second = (list(islice(Loader(lambda x=source: x, 0, 4, threads=2).batches(), 3)) for source in sources)
    np.testing.assert_equal(first, second)
    assert first[0].arrays["frames"].shape == (4, 5, 65, 65, 3)
    assert [video.name for video in held_out_set(config(tmp_path / "packed", stage).data).videos] == ["c"]
    with pytest.raises(UsageError, match=r"packed with data.split=val"):
        held_out_set(config(tmp_path / "packed", stage, split="test-dev").data)


def test_a_stage_names_the_set_that_it_lacks(collection):
    with pytest.raises(UsageError, match="no DAVIS/ folder"):
        training_sets(config(collection / "YTB", "pre_ytb_dav").data)
    with pytest.raises(UsageError, match="laid out as youtube"):
        training_sets(config(collection / "YTB", "pre_dav").data)


@pytest.mark.parametrize(("stage", "frames"), [("pre", 5), ("pre_dav", 6)])
def test_enable_prev_frame_adds_a_frame_except_to_static_clips(collection, stage, frames):
    source = make_task(config(collection, stage, enable_prev_frame=True)).source()
    assert len(source.example(0, np.random.default_rng(0))["frames"]) == frames


def test_youtube_frames_follow_meta_json(collection):
    assert list(training_sets(config(collection, "ytb").data)[0].videos[0].labelled) == [0, 1, 2, 3, 4, 5]
    [sparse] = held_out_set(config(collection, test_set="youtube").data).videos
    assert ([int(name) for name in sparse.frame_names], sparse.given) == ([2, 4, 6, 8], [0, 1])
    [dense] = held_out_set(config(collection / "YTB", **{"youtube.all_frames": True}).data).videos
    assert ([int(name) for name in dense.frame_names], dense.given, dense.submitted) == (
        [*range(2, 9)],
        [0, 2],
        [0, 2, 4, 6],
    )
    with pytest.raises(NothingToScore):
        make_task(config(collection / "YTB")).evaluator()


def test_davis_2016_merges_objects_and_full_resolution_is_scored_at_480(tmp_path):
    write_davis(tmp_path, "Full-Resolution")
    dataset = held_out_set(config(tmp_path, **{"davis.year": 2016, "davis.resolution": "Full-Resolution"}).data)
    assert (object_ids(dataset.videos[0].mask(0)), dataset.output_height) == ([1], 480)


def test_a_listed_name_cannot_leave_its_folder(tmp_path):
    write_davis(tmp_path)
    (tmp_path / "ImageSets/2017/val.txt").write_text("../480p/c")
    with pytest.raises(UsageError, match="not the name of a video"):
        held_out_set(config(tmp_path).data)


@pytest.mark.parametrize("layout", ["{kind}/{video}", "{video}/{kind}"])
def test_own_folders_are_surveyed(tmp_path, caplog, layout):
    caplog.set_level(logging.INFO, "jaxtrain")

    def folders(video):
        return [tmp_path / layout.format(kind=kind, video=video) for kind in ("frames", "masks")]

    write_video(*folders("my clip"), labelled=(1, 4))
    write_video(*folders("blank"), relabel=lambda time, labels: 0 * labels)
    write_video(*folders("broken"))
    (folders("broken")[0] / "00003.jpg").write_text("no image")
    source = make_task(config(tmp_path)).source()
    assert "1 videos, 6 frames, 2 of them labelled, 2 objects" in caplog.text
    assert "blank: its masks show no object" in caplog.text
    assert "00003.jpg: it is not an image" in caplog.text
    assert source.example(0, np.random.default_rng(0))["object_count"] > 0


def test_a_video_with_one_mask_is_moved_like_a_static_image_also_when_packed(tmp_path):
    write_video(tmp_path / "mine/frames", tmp_path / "mine/masks", labelled=[2])
    assert (
        main(["--mode=pack", "--config=vos", f"--config.data.root={tmp_path}/mine", f"--output={tmp_path}/packed"]) == 0
    )
    for root in ("mine", "packed"):
        labels = make_task(config(tmp_path / root, merge=0.0)).source().example(0, np.random.default_rng(0))["labels"]
        assert (labels[0] != labels[1]).any()
        assert held_out_set(config(tmp_path / root).data).videos[0].given == [2]


@pytest.mark.parametrize(
    ("name", "presets", "videos"), [("ECSSD", "pre", 25), ("DAVIS2016", "pre_dav", 3), ("late-objects", "aott", 1)]
)
def test_real_layouts(name, presets, videos):
    [dataset] = training_sets(config(real_data(name), presets).data)
    assert len(dataset.videos) == videos
    assert all(object_ids(video.mask(video.labelled[0])) == [1] for video in dataset.videos)
