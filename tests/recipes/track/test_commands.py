"""Training the variants and tracking as a user does."""

import json
from fractions import Fraction

import numpy as np
import pytest

from jaxtrain.cli import main
from jaxtrain.data.images import write_picture
from jaxtrain.data.playback import Playback
from jaxtrain.data.scenes import Scene
from jaxtrain.data.video_files import VideoFile
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.storage.checkpoint import read_checkpoint
from tests.recipes.track import layouts
from tests.support import read_rows

pytestmark = pytest.mark.slow

# Each strategy goes with one variant here, and is tested alone with the engine.
VARIANTS = {
    "history,dwa": ["--config.model.history.frames=2", "--config.test.metric=loss"],
    "fusion,uncertainty": ["--config.test.flip=true", "--config.model.radar.pillar=1.5,2,2"],
    "ddd,padnet,gradnorm,grouped": ["--config.model.padnet.chosen_senders=true"],
    "pose,uniform": ["--config.model.heads=pose,ltrb", "--config.model.node=gcn"],
}


@pytest.mark.parametrize("presets", VARIANTS)
def test_a_variant_learns_and_resumes_exactly(tmp_path, presets):
    command = [
        f"--config=track:smoke,{presets}",
        "--config.model.node=conv",
        "--config.log_every=1",
        *VARIANTS[presets],
    ]
    unwatched = [*command, f"--workdir={tmp_path / 'b'}", "--config.eval_every=-1", "--config.picture_every=-1"]
    assert (
        main([*command, f"--workdir={tmp_path / 'a'}"])
        == main([*unwatched, "--config.stop_at=7"])
        == main(unwatched)
        == 0
    )
    np.testing.assert_equal(*(read_checkpoint(tmp_path / name / "checkpoints" / "30").arrays for name in "ab"))
    rows = read_rows(tmp_path / "a")
    assert np.mean([row["train/loss"] for row in rows[-5:]]) < 0.8 * np.mean([row["train/loss"] for row in rows[:5]])
    assert np.isfinite(json.loads((tmp_path / "a" / "summary.json").read_text())["value"])
    assert list(tmp_path.glob("a/pictures/train/example*.jpg"))
    if "padnet" in presets:
        assert rows[0]["train/loss"] == pytest.approx(rows[0]["train/total"] + rows[0]["train/total_inter"])
        assert rows[-1]["train/weight/loss_hm+loss_reg+loss_wh"] != 1


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The contract's run, whose programs are then in the cache. It reports its best few peaks, however weak."""
    workdir = tmp_path_factory.mktemp("track")
    assert main(["--config=track:smoke", "--config.precision=fp32", f"--workdir={workdir}"]) == 0
    return [f"--workdir={workdir}", "--config.test.threshold=0"]


@pytest.mark.xdist_group("track:smoke")
def test_a_video_and_a_folder_give_rows_and_a_video(run, tmp_path):
    frames = [Scene([0], (50, 70), (2, 2)).render(time)[0] for time in range(3)]
    with VideoWriter(tmp_path / "in.mp4", Playback(Fraction(1, 10))) as writer:
        for number, frame in zip((4, 5, 10), frames, strict=True):
            writer.write(frame)
            write_picture(tmp_path / "frames" / f"{number}.png", frame)
    for source, numbers, rate in (("in.mp4", {1, 2, 3}, 10), ("frames", {4, 5, 10}, 24)):
        assert main(["--mode=predict", *run, f"--input={tmp_path / source}", f"--output={tmp_path / 'out'}"]) == 0
        rows = np.loadtxt(tmp_path / "out" / "tracks.txt", delimiter=",")
        video = VideoFile(tmp_path / "out" / "tracks.mp4")
        assert (set(rows[:, 0]), rows[:, 1].min(), set(rows[:, 6:].ravel())) == (numbers, 1, {-1})
        assert ([frame.shape for frame in video], video.playback.rate) == ([(50, 70, 3)] * 3, rate)
        results = json.loads((tmp_path / "out" / "results.json").read_text())
        assert [result["track_id"] for result in results] == rows[:, 1].tolist()


@pytest.mark.xdist_group("track:smoke")
@pytest.mark.parametrize("public", [False, True])
def test_saved_results_score_as_the_model_does(run, tmp_path, public):
    flags = [
        *run,
        f"--config.data.root={layouts.mot(tmp_path)}",
        "--config.data.split=train",
        f"--config.test.public={public}",
    ]
    assert main(["--mode=predict", *flags, f"--output={tmp_path / 'out'}"]) == 0
    assert main(["--mode=score", *flags, f"--input={tmp_path / 'out'}", f"--output={tmp_path / 'a.json'}"]) == 0
    assert main(["--mode=eval", *flags, f"--output={tmp_path / 'b.json'}"]) == 0
    saved, direct = (json.loads((tmp_path / f"{name}.json").read_text()) for name in "ab")
    assert all(saved[name] == pytest.approx(direct[name]) for name in ("MOTA", "HOTA", "false_positives"))
    ids = {line.split(",")[1] for line in (tmp_path / "out" / "walk.txt").read_text().splitlines()}
    assert (len(ids) <= 2) == public
