"""SAM 2.1's training against its authors' code, and the sampling of its prompts and clips."""

from dataclasses import dataclass, replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image

from jaxtrain import load_config, make_task
from jaxtrain.recipes.vos.sam2.losses import Candidates, round_loss
from jaxtrain.recipes.vos.sam2.objective import TERMS, ClipPass, TrainingSettings
from jaxtrain.recipes.vos.sam2.prompt_sampling import PointSampler, PromptPlan, draw_plan
from jaxtrain.weights.torch_layout import to_torch
from tests.recipes.vos.layouts import write_video
from tests.recipes.vos.sam2.original import TINY, read, tiny_variables
from tests.support import noise, reference

EXPECTED = reference("sam2/train.npz")
SETTINGS = TrainingSettings.from_config(load_config("vos:sam2_tiny,mose"))
PLANS = {
    "mask": PromptPlan([True, False, False], [False] * 3, True, False),
    "two_masks": PromptPlan([True, False, True], [False] * 3, True, False),
    "clicks": PromptPlan([True, False, False], [True, True, False], False, False),
}


@dataclass(frozen=True)
class ReplayedClicks:
    """Gives the clicks that the original drew."""

    def first_points(self, time, truth, labelled, as_box):
        return jnp.stack([EXPECTED["clicks_points0"][:, 0], jnp.full((2, 3), -1.0)], axis=1)

    def correction(self, time, number, truth, labelled, predicted):
        by_frame = jnp.stack([EXPECTED["clicks_points0"][:, 1:], EXPECTED["clicks_points1"]])
        return by_frame[time, :, number - 1]


@jax.jit
def loss_and_gradients(variables, plan, frames):
    def loss(params):
        keys, truth = jax.random.split(jax.random.key(0), 1), jnp.asarray(EXPECTED["masks"])
        clip_pass = ClipPass(TINY, SETTINGS, variables | {"params": params}, plan, ReplayedClicks(), keys)
        results = clip_pass.run(frames[None], truth, jnp.ones_like(truth))
        terms = results.terms._replace(focal=results.terms.focal + results.terms.missed)
        by_frame = jnp.stack([getattr(terms, name).mean(1) for name in TERMS], axis=1)
        return (by_frame * jnp.array([getattr(SETTINGS.weights, name) for name in TERMS])).sum(), by_frame

    return jax.value_and_grad(loss, has_aux=True)(variables["params"])


@cache
def clip():
    frames = [read(f"DAVIS-first-frame/JPEGImages/480p/tennis/{time:05d}.jpg") for time in (0, 1, 0)]
    return np.stack([Image.fromarray(frame).resize((256, 256), Image.Resampling.BICUBIC) for frame in frames])


@pytest.mark.slow
@pytest.mark.parametrize("case", PLANS)
def test_losses_and_gradients_are_the_originals(case):
    plan = PromptPlan(*map(np.array, PLANS[case]))
    (loss, terms), gradients = loss_and_gradients(tiny_variables(), plan, clip())
    assert_allclose(terms, EXPECTED[f"{case}_terms"], 0, 5e-5)
    assert_allclose(loss, EXPECTED[f"{case}_loss"], 0, 1e-3)
    tensors, norms = to_torch({"params": gradients}), EXPECTED[f"{case}_grad_norm"]
    tensors["no_memory_positional_encoding"] = np.zeros(1)  # Nothing reads it, so here it is a constant.
    for name, norm, probe in zip(EXPECTED["names"], norms, EXPECTED[f"{case}_grad_probe"], strict=True):
        gradient = tensors[name]
        assert_allclose(np.linalg.norm(gradient.ravel()), norm, 5e-3, 1e-5, err_msg=name)
        assert_allclose(
            (gradient * noise(f"probe{name}", gradient.shape)).sum(), probe, 0, norm / 100 + 1e-5, err_msg=name
        )
    assert set(tensors) == set(EXPECTED["names"])


def test_plans_have_the_published_chances():
    plans = jax.vmap(lambda key: draw_plan(SETTINGS.prompts, key, 8))(jax.random.split(jax.random.key(0), 4000))
    starts, corrected, uses_masks, _ = map(np.asarray, plans)
    assert starts[:, 0].all()
    assert_allclose([uses_masks.mean(), starts[:, 1:].any(1).mean()], 0.5, atol=0.03)
    assert not corrected[uses_masks].any()
    assert (corrected >= starts)[~uses_masks].all()
    one_start = ~uses_masks & (starts.sum(1) == 1)
    assert_allclose(np.bincount(corrected[one_start].sum(1)) / one_start.sum(), [0, 0.5, 0.5], atol=0.05)


rectangles = st.tuples(st.integers(0, 15), st.integers(0, 15), st.integers(1, 16), st.integers(1, 16))


def painted(rectangle):
    left, top, width, height = rectangle
    mask = np.zeros((1, 32, 32), bool)
    mask[:, top : top + height, left : left + width] = True
    return mask


@jax.jit
def sample_points(seed, truth, predicted):
    settings = replace(SETTINGS.prompts, truth_click_chance=0.0)
    sampler, labelled = PointSampler(settings, jax.random.split(jax.random.key(seed), 1)), jnp.ones_like(truth)
    box, click = (sampler.first_points(0, truth, labelled, as_box)[0] for as_box in (True, False))
    return box, click, sampler.correction(0, 1, truth, labelled, predicted)[0]


@given(st.integers(0, 1000), rectangles, rectangles)
def test_sampled_points_are_right_about_the_truth(seed, true_rectangle, predicted_rectangle):
    truth, predicted = painted(true_rectangle), painted(predicted_rectangle)
    box, click, correction = map(np.asarray, sample_points(seed, truth, predicted))
    left, top, width, height = true_rectangle
    corners = [[left, top], [left + width - 1, top + height - 1]]
    assert (abs(box[:, :2] - corners) <= 0.1 * np.array([width - 1, height - 1]) + 1e-5).all()
    assert box[:, 2].tolist() == [2, 3]
    assert truth[0, int(click[0, 1]), int(click[0, 0])]
    assert click[:, 2].tolist() == [1, -1]
    x, y, label = correction.astype(int)
    assert label == truth[0, y, x]
    assert predicted[0, y, x] != label if (truth != predicted).any() else label == 0


def test_void_pixels_do_not_count():
    truth, void = painted((4, 4, 10, 10)), painted((8, 0, 16, 16))
    logits = noise("logits", (1, 1, 32, 32)).astype(np.float32)

    def terms(logits):
        return round_loss(Candidates(logits, np.ones((1, 1)), np.ones((1, 1), bool), jnp.ones(1)), truth, ~void, 20.0)

    np.testing.assert_array_equal(terms(logits), terms(np.where(void, 50, logits)))
    assert terms(np.where(void, logits, 50)).focal > terms(logits).focal


def test_a_missed_object_does_not_swamp_the_focal_loss():
    truth = painted((0, 0, 16, 16))
    absent = Candidates(np.full((1, 1, 32, 32), -1024.0), np.ones((1, 1)), np.ones((1, 1), bool), -jnp.ones(1))
    terms = round_loss(absent, truth, np.ones_like(truth), 20.0)
    assert_allclose([terms.focal[0], terms.missed[0]], [0, 256 * truth.mean()])


@pytest.mark.parametrize("labelled", [range(6), [0, 3], [2]])
def test_clips_keep_frames_and_labels_together(labelled, tmp_path):
    write_video(tmp_path / "frames", tmp_path / "masks", labelled=labelled, size=(48, 64))
    for mask_file in (tmp_path / "masks").iterdir():  # The frames show exactly the objects, in white.
        [frame_file] = (tmp_path / "frames").glob(f"{mask_file.stem}.*")
        Image.fromarray(255 * (np.asarray(Image.open(mask_file)) > 0).astype(np.uint8)).save(frame_file)
    settings = {"data.root": str(tmp_path), "model.image_size": 64, "data.max_objects": 4, "augment.merge": 0.0}
    source = make_task(load_config("vos:sam2_tiny,finetune", settings)).source()
    for seed in range(10):
        clip = source.example(0, np.random.default_rng(seed))
        assert clip["frames"].shape == (*clip["labels"].shape, 3) == (4, 64, 64, 3)
        assert set(np.unique(clip["labels"][0])) == set(range(clip["object_count"] + 1)) != {0}
        is_white, is_object = clip["frames"].mean(-1) > 160, clip["labels"] > 0
        assert (is_white & is_object).sum() > 0.8 * (is_white | is_object).sum()
