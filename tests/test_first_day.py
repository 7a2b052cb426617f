"""A new user's first commands, with XLA's default settings. CI also runs them on the newest libraries."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.images import list_frames, read_frame
from jaxtrain.data.video_files import VideoFile
from tests.support import ROOT, read_rows
from tests.videos import save_video

pytestmark = pytest.mark.slow


def test_train_with_workers_resume_predict_on_an_mp4_and_export(tmp_path):
    def run(flags):
        environment = os.environ | {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"}
        command = [sys.executable, ROOT / "main.py", *flags.split()]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    videos = shutil.copytree(ROOT / "tests/reference/format-1/vos/videos", tmp_path / "videos")
    save_video(tmp_path / "clip.mp4", map(read_frame, list_frames(videos / "frames/a")))
    run("--config=vos:smoke --config.data.root=videos --config.data.workers=2 --config.stop_at=10 --workdir=run")
    run("--workdir=run --config.stop_at=0 --config.data.workers=0")
    assert [row["step"] for row in read_rows(tmp_path / "run")] == [10, 20, 30]

    run("--mode=export --workdir=run --output=model.safetensors --config.export.size=33,49")
    assert len(list(tmp_path.glob("model.*"))) == 3
    clip = "--input=clip.mp4 --mask=videos/masks/a/00000.png --output=out"
    run(f"--mode=predict --config=vos:smoke --weights=model.safetensors {clip}")
    np.testing.assert_array_equal(Image.open(tmp_path / "out/00000.png"), Image.open(videos / "masks/a/00000.png"))
    assert len(list(VideoFile(tmp_path / "out/overlay.mp4"))) == len(list(tmp_path.glob("out/*.png"))) == 4
