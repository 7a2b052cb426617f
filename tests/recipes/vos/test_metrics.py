import statistics

import cv2
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from jaxtrain.recipes.vos import metrics
from tests.support import reference

CASE = reference("vos/metrics.npz")


@pytest.mark.parametrize(("name", "j", "f"), list(zip(CASE["names"], CASE["J"], CASE["F"], strict=True)))
def test_masks_score_as_in_the_official_toolkit(name, j, f):
    masks = CASE[f"{name}_truth"] > 0, CASE[f"{name}_pred"] > 0
    assert (metrics.region_similarity(*masks), metrics.boundary_accuracy(*masks)) == pytest.approx((j, f), abs=1e-9)


def test_a_video_scores_as_in_the_official_toolkit():
    pairs = zip(CASE["video_truth"][1:-1], CASE["video_pred"][1:-1], strict=True)
    scores = np.stack([metrics.frame_scores(*pair, [1, 2, 3]) for pair in pairs], axis=1)
    result = metrics.summarise({f"video_{index}": rows for index, rows in enumerate(scores)})
    for index, measure in enumerate("JF"):
        np.testing.assert_allclose(scores[..., index], CASE[f"video_{measure}"], atol=1e-9, rtol=0)
        rows = result.details["per_object"].values()
        found = [[row[measure + suffix] for suffix in ("", "_recall", "_decay")] for row in rows]
        np.testing.assert_allclose(found, CASE[f"video_{measure}_stats"], atol=1e-9, rtol=0)
    assert result.scores["J&F"] == pytest.approx(CASE["video_JF"], abs=1e-9)


@given(seed=st.integers(0, 1000), size=st.sampled_from([(40, 60), (270, 480), (20, 4500)]))
def test_boundary_accuracy_equals_the_toolkits_dilation_by_a_disk(seed, size):
    rng, radius = np.random.default_rng(seed), int(np.ceil(0.008 * np.hypot(*size)))
    masks = [cv2.resize(rng.random((4, 6)), size[::-1]) > 0.7 for _ in range(2)]
    edges = [metrics._boundary(mask) for mask in masks]
    assume(all(edge.any() for edge in edges))
    disk = np.uint8(np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= radius)
    shares = [cv2.dilate(np.uint8(other), disk)[edge].mean() for edge, other in (edges, edges[::-1])]
    assert metrics.boundary_accuracy(*masks) == pytest.approx(statistics.harmonic_mean(map(float, shares)))
