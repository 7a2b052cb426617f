"""The exported step, in a process that knows nothing of jaxtrain."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

from jaxtrain.cli import main
from jaxtrain.config.loading import load_config
from jaxtrain.data.images import write_picture
from jaxtrain.data.masks import write_mask
from jaxtrain.recipes.vos.aot.model import Segmenter
from jaxtrain.runtime import run_once
from jaxtrain.weights.files import to_safetensors
from jaxtrain.weights.torch_layout import to_torch
from tests.support import ROOT

ALONE = """
import sys
import numpy as np
frames, mask = np.load("frames.npy"), np.load("mask.npy")
{}
np.save("labels.npy", found)
assert "jaxtrain" not in sys.modules
"""
RING = ["test.memory_gap=2", "test.memory_frames=3", "test.short_term_skip=2", "test.flip=true"]
ZOOM = ["test.max_zoom=2", "test.background_bias=-0.2"]


@pytest.mark.parametrize("settings", [["export.platforms=cpu,cuda,tpu"], RING, ZOOM], ids=["plain", "ring", "zoom"])
def test_the_docs_loop_gives_predicts_masks(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config("vos:smoke")
    variables = run_once(Segmenter.from_config(config).random_variables, jax.random.key(0))
    (tmp_path / "weights.safetensors").write_bytes(to_safetensors(to_torch(variables), {}))
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (9, 5, 7, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    mask = rng.integers(0, 4, (5, 7), np.uint8).repeat(8, 0).repeat(8, 1)
    mask[:3] = 255
    if settings == ZOOM:
        mask[:20] = mask[:, :28] = 0
    for time, frame in enumerate(frames):
        write_picture(tmp_path / "clip" / f"{time}.png", frame)
    write_mask(tmp_path / "first.png", mask)
    np.save("frames.npy", frames)
    np.save("mask.npy", mask)

    model = ["--config=vos:smoke", "--weights=weights.safetensors", "--config.export.size=40,56"]
    model += [f"--config.{setting}" for setting in settings]
    assert main(["--mode=predict", *model, "--input=clip", "--mask=first.png", "--output=out"]) == 0
    assert main(["--mode=export", *model, "--output=model.safetensors"]) == 0
    loop = (ROOT / "docs/deploying.md").read_text().split("```python")[1].split("```")[0]
    subprocess.run([sys.executable, "-c", ALONE.format(loop)], check=True)

    expected = np.array([Image.open(next((tmp_path / "out").rglob(f"{time}.png"))) for time in range(1, 9)])
    assert len(np.unique(expected[-1])) > 1
    assert (np.load("labels.npy") == expected).mean() >= 0.9995  # The resizing rounds otherwise, which may flip a tie.
