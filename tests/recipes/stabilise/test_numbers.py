from functools import partial

import cv2
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.data.scenes import collage
from jaxtrain.recipes.stabilise import losses, objective, spline
from jaxtrain.recipes.stabilise.data import training_source
from jaxtrain.recipes.stabilise.metrics import Jitter, JitterComparison
from tests.support import noise, reference

VALUES = reference("video/tps.npz")
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def test_the_spline():
    offsets, points = VALUES["offsets"], VALUES["control_points"]
    close(spline.CONTROL_POINTS, points)
    close(spline.sampling_grid(offsets, 16, 24), VALUES["grid"])
    for actual, name in zip(jax.jit(spline.warp_images)(VALUES["image"], offsets), ("warped", "mask"), strict=True):
        close(actual, VALUES[name])
    close(jax.jit(spline.map_points)(offsets, np.stack([points] * 2)), points + offsets)
    close(spline.map_points_on_host(offsets[0], points), points + offsets[0])


def test_no_offsets_are_the_identity():
    close(jax.jit(spline.warp_images)(VALUES["image"], np.zeros((2, 25, 2)))[0], VALUES["image"])


@given(st.floats(-3, 3), st.floats(0.5, 2), st.floats(-1, 1))
def test_a_similarity_is_no_distortion(turn, zoom, shift):
    matrix = zoom * np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    offsets = spline.CONTROL_POINTS @ matrix + shift - spline.CONTROL_POINTS
    assert jax.jit(losses.distortion_loss)(offsets[None]) < 1e-10


def test_a_stretch_is_distortion():
    """One leg of each triangle grows by a tenth of a quarter."""
    close(losses.distortion_loss(spline.CONTROL_POINTS[None] * [0.1, 0]), 0.025**2, atol=0)


def test_the_masked_error_is_a_mean_over_samples_and_an_empty_mask_counts_as_zero():
    masks = np.zeros((2, 4, 4, 1))
    masks[0, :2] = 0.5
    close(losses.masked_mse(np.ones((2, 4, 4, 3)), np.full((2, 4, 4, 3), 3.0), masks), (0.5 * 2) ** 2 / 0.5 / 2)


def test_correlation_follows_its_formula():
    first, second = (noise(name, (1, 2, 3, 5)) for name in "ab")
    a, b = (x.reshape(6, 5) / np.linalg.norm(x.reshape(6, 5), axis=1, keepdims=True) for x in (first, second))
    products = (a @ b.T).clip(0) / np.linalg.norm((a @ b.T).clip(0), axis=0)
    close(losses.feature_correlation(first, second)[0], (products - products.min()) / np.ptp(products))


def test_the_true_offsets_undo_synthetic_shake_in_every_term():
    settings = {"data.size": [72, 96], "data.matches": 100, "data.generated.count": 2, "data.motion.speed": [1.0, 1.0]}
    config = jaxtrain.load_config("stabilise", settings | {"data.shake.strength": [1.0, 1.0], "data.border": 0.0})
    sample = training_source(config).example(0, np.random.default_rng(0))
    points, batch = spline.CONTROL_POINTS, {name: x[None] for name, x in sample.items()}
    views = [cv2.findHomography(x[:, 2:], x[:, :2])[0] for x in sample["matches"]]
    true = np.stack([cv2.perspectiveTransform(points[None], view)[0] - points for view in views])
    loss_settings = objective.LossSettings.from_config(config)
    terms = jax.jit(lambda offsets: objective.loss_from_offsets(loss_settings, {}, batch, offsets).metrics)
    undone, left = terms(true), terms(0 * true)
    assert all(undone[name] < 0.2 * left[name] for name in ("loss_image", "loss_temporal", "loss_surf"))

    frames = objective.network_input(batch)
    np.testing.assert_array_equal(frames[:, -1], sample["shaky"])  # No target leaks into either time's input.
    np.testing.assert_array_equal(frames[1, -2], sample["stable"][-2])


@pytest.mark.parametrize(("wobble", "expected"), [(0, 0), (1, 4)])
def test_jitter_ignores_a_pan_and_black_margins(wobble, expected):
    picture, jitter = collage(np.random.default_rng(0), 256), Jitter()
    lefts = [20 + 3 * time + wobble * (-1) ** time for time in range(6)]
    frames = [np.pad(picture[:120, left : left + 160], ((10, 10), (10, 10), (0, 0))) for left in lefts]
    close([*map(jitter.add, frames)], [np.nan] * 2 + [expected] * 4, atol=0.05)

    comparison = JitterComparison()
    blackened = [comparison.add(frame, 0 * frame) for frame in frames][-1]
    assert blackened["jitter"] == blackened["input_jitter"]
