"""DINOv2 as an encoder, and the direct path that matches its features."""

import jax
import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain.data.images import read_frame
from jaxtrain.engine.build import unresolved_task
from jaxtrain.nn.backbones.dinov2 import DINOv2
from jaxtrain.recipes.vos.aot.matching import upsample_along_edges
from jaxtrain.trees import with_leaves
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import from_torch
from tests.support import real_data, reference

HUB_NAME = jaxtrain.load_config("vos:dinov2_deaott").model.pretrained


@pytest.fixture(scope="module")
def tensors():
    try:
        return read_pretrained(HUB_NAME)
    except jaxtrain.UsageError as error:
        if "Hugging Face hub" not in str(error):
            raise
        pytest.skip("needs facebook/dinov2-small from the Hugging Face hub")


@pytest.mark.parametrize("size", ["98x154", *(pytest.param(x, marks=pytest.mark.slow) for x in ("224x224", "518x518"))])
def test_features_equal_those_of_transformers(tensors, size):
    images = np.random.default_rng(0).standard_normal((1, *map(int, size.split("x")), 3), np.float32)
    variables = from_torch(jax.eval_shape(DINOv2().init, jax.random.key(0), images), tensors, HUB_NAME)
    tokens = jax.jit(DINOv2().apply)(variables, images)
    found = np.concatenate([tokens.image, tokens.patches.reshape(-1, 384)])
    np.testing.assert_allclose(found[:: len(found) // 40, ::4], reference("vos/dinov2.npz")[size], atol=1e-3)


@pytest.mark.slow
def test_the_untrained_network_follows_objects_with_the_hubs_features(tensors):
    config = jaxtrain.load_config("vos:dinov2_deaotl", {"test.memory_gap": 2})
    task = unresolved_task(config)
    variables = jax.jit(task.init)(jax.random.key(0))
    variables = with_leaves(variables, task.pretrained(variables))
    video = real_data("DAVIS")
    frames = [read_frame(video / f"JPEGImages/480p/dog-agility/{time:05d}.jpg") for time in range(6)]
    first, last = (np.asarray(Image.open(video / f"Annotations/480p/dog-agility/{time:05d}.png")) for time in (0, 5))
    tracker = jaxtrain.Tracker(config, variables)
    tracker.track(frames[0], first)
    *_, found = (tracker.track(frame) for frame in frames[1:])
    assert (found & last).sum() / (found | last).sum() > 0.1 + (first & last).sum() / (first | last).sum()


def test_enlarged_logits_follow_an_edge_that_lies_inside_a_cell():
    logits = np.broadcast_to(np.float32([4, 4, 0, -4, -4])[:, None], (1, 3, 5, 1))
    guide = np.broadcast_to(8.0 * (np.arange(10) < 5)[:, None], (1, 6, 10, 1))
    enlarged = upsample_along_edges(logits, guide)[0, :, :, 0]
    np.testing.assert_allclose(enlarged, np.broadcast_to([4] * 5 + [-4] * 5, (6, 10)), atol=0.05)
