from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter, uniform_filter
from skimage.color import hsv2rgb, rgb2hsv

import jaxtrain
from jaxtrain.config.settings import settings_from
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.recipes.segdepth import augment, geometry, losses, metrics, mixing, monodepth
from jaxtrain.recipes.segdepth.model import ModelSettings, run_inference
from tests.support import reference

DEPTH, LABELS = reference("segdepth/monodepth.npz"), reference("segdepth/segmentation.npz")
SIDES, CAMERA = ("prev", "next"), DEPTH["K"][:, :3, :3]
NEIGHBOURS = np.stack([DEPTH[f"frame_{side}"] for side in SIDES], 1)
PYRAMID = [DEPTH[f"target_s{scale}"] for scale in range(4)]
LEARNED = {name: x for name, x in DEPTH.items() if f"grad_{name}" in DEPTH}
KEYS = jax.random.split(jax.random.key(0), 2)
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def published(kind, section, **overrides):
    settings = {f"{section}.{key}": x for key, x in overrides.items()}
    return settings_from(kind, jaxtrain.load_config("segdepth:published,depth1", settings)[section])


def motions(learned):
    poses = {side: jnp.hstack([learned[f"axisangle_{side}"], learned[f"translation_{side}"]]) for side in SIDES}
    return jnp.stack([geometry.pose_matrix(pose, side == "prev") for side, pose in poses.items()], 1)


def by_scale(learned, **options):
    disparities = [learned[f"disp_s{scale}"] for scale in range(4)]
    settings = published(monodepth.MonodepthSettings, "loss.mono", **options)
    return monodepth.losses_by_scale(settings, disparities, PYRAMID, NEIGHBOURS, CAMERA, motions(learned))


def test_each_step_of_the_depth_loss():
    @jax.jit
    def steps(learned):
        depth, moves = geometry.disparity_to_depth(learned["disp_s0"], (0.1, 100)), motions(learned)
        points = geometry.backproject(depth, CAMERA)
        warped = monodepth.warp_neighbours(depth, NEIGHBOURS, CAMERA, moves)
        errors, unmoved = (monodepth.photometric_error(x, PYRAMID[0][:, None]) for x in (warped, NEIGHBOURS))
        actual = {"depth_s0": depth, "points_s0": points, "automask_s0": errors.min(1) < unmoved.min(1)}
        for i, side in enumerate(SIDES):
            grid = geometry.project(points, CAMERA, moves[:, i]) / np.array([23.5, 15.5]) - 1
            actual |= {f"T_{side}": moves[:, i], f"grid_{side}_s0": grid, f"warped_{side}_s0": warped[:, i]}
            actual[f"photo_{side}_s0"] = errors[:, i, ..., None]
        penalties = [monodepth.smoothness_loss(learned[f"disp_s{scale}"], image) for scale, image in enumerate(PYRAMID)]
        return actual | {"smooth_per_scale": penalties, "loss_per_scale": by_scale(learned)}

    for name, actual in steps(LEARNED).items():
        # The original's float32 variances are themselves up to 2.1e-5 from exact. The next test is exact.
        close(actual, DEPTH[name], err_msg=name, atol=3e-5 if name.startswith("photo") else 1e-5)


@pytest.mark.parametrize("side", SIDES)
def test_the_photometric_error_against_float64(side):
    a, b = DEPTH[f"warped_{side}_s0"].astype(float), PYRAMID[0].astype(float)
    x, y, products, squares = (uniform_filter(z, (1, 3, 3, 1), mode="mirror") for z in (a, b, a * b, a**2 + b**2))
    ssim = (2 * x * y + 1e-4) * (2 * (products - x * y) + 9e-4) / (x**2 + y**2 + 1e-4) / (squares - x**2 - y**2 + 9e-4)
    exact = (0.85 * ((1 - ssim) / 2).clip(0, 1) + 0.15 * np.abs(a - b)).mean(-1)
    close(jax.jit(monodepth.photometric_error)(a, b), exact)
    close(DEPTH[f"photo_{side}_s0"][..., 0], exact, atol=3e-5)


def test_the_depth_loss_and_its_gradients():
    value, gradients = jax.jit(jax.value_and_grad(lambda x: by_scale(x).mean()))(LEARNED)
    close(value, DEPTH["loss_default"])
    assert len(gradients) == 8
    for name, gradient in gradients.items():
        close(gradient, DEPTH[f"grad_{name}"], atol=0.01 * np.abs(DEPTH[f"grad_{name}"]).max(), err_msg=name)


@pytest.mark.parametrize(
    ("name", "options"),
    [("no_ssim", {"ssim": False}), ("average", {"average": True}), ("no_automask", {"automask": False})],
)
def test_the_depth_losses_options(name, options):
    close(jax.jit(partial(by_scale, **options))(LEARNED).mean(), DEPTH[f"loss_{name}"])


def test_berhu():
    inputs = [LABELS[f"berhu_{name}"] for name in ("pred", "target", "mask")]
    value, gradient = jax.jit(jax.value_and_grad(losses.berhu))(*inputs)
    close(value, LABELS["berhu"])
    close(gradient, LABELS["berhu_grad"])
    close(jax.jit(partial(losses.berhu, log=True))(*inputs), LABELS["berhu_log"])


def test_what_is_zero_has_finite_gradients():
    x, ignored = LABELS["student_logits"], np.full((2, 20, 24), 255)

    def total(logits):
        terms = losses.berhu(logits, x, 1), losses.feature_distance(logits, x), losses.cross_entropy([logits], ignored)
        return sum(terms) + geometry.pose_matrix((logits - x)[0, 0, :6, 0])[0, 1]

    value, gradient = jax.jit(jax.value_and_grad(total))(x)
    assert value == pytest.approx(0, abs=1e-5)
    assert np.isfinite(gradient).all()


def test_cross_entropy():
    loss = jax.jit(lambda *logits: losses.cross_entropy(logits, LABELS["labels"]))
    close(loss(LABELS["student_logits"]), LABELS["ce"])
    close(loss(LABELS["student_logits"], LABELS["small_logits"]), (LABELS["ce"] + LABELS["ce_small"]) / 2)


def test_depthmix_and_the_pseudo_label_loss():
    disparity = LABELS["disparity"][..., 0]
    for name, least in (("depthcomp_mask_ft04", 0.4), ("depthcomp_mask", 0.0)):
        mask = mixing.depth_mask(
            published(mixing.MixSettings, "mix", mask="depthcomp", foreground=[least] * 2), disparity, KEYS
        )
        np.testing.assert_array_equal(mask, LABELS[name])
    close(mixing.mix_with_next(mask, LABELS["images"]), LABELS["mixed_images"])
    close(mixing.mix_with_next(mask, LABELS["teacher_probs"]), LABELS["mixed_probs"])
    labels, top = (mixing.mix_with_next(mask, x) for x in jax.jit(losses.pseudo_labels)(LABELS["teacher_probs"]))
    np.testing.assert_array_equal(labels, LABELS["pseudo_label"].clip(0, 5))
    close((top >= 0.968).mean(), LABELS["confident_share"])
    value, gradient = jax.jit(jax.value_and_grad(losses.pseudo_label_loss))(
        LABELS["student_logits"], labels, top >= 0.968
    )
    close(value, LABELS["pseudo_loss"])
    close(gradient, LABELS["pseudo_loss_grad"], atol=1e-8)


def test_classmix_takes_half_of_the_classes_present():
    labels, keys = LABELS["teacher_probs"][1].argmax(-1), jax.random.split(jax.random.key(0), 100)
    masks = np.asarray(jax.jit(mixing.class_mask, static_argnums=1)(np.stack([labels] * 100), 9, keys))
    by_choice = {tuple(np.unique(labels[mask])): mask for mask in masks}
    assert len(by_choice) == 10  # Two of five.
    np.testing.assert_array_equal(by_choice[tuple(sorted(LABELS["class_choice"]))], LABELS["class_mask"])


def test_the_threshold_masks_stay_in_their_ranges():
    ramp = np.linspace(0, 1, 1000, dtype=np.float32).reshape(1, 20, 50) ** 3
    keys, disparity = jax.random.split(jax.random.key(0), 200), ramp.repeat(200, 0)
    density, edges = np.histogram(np.log1p(ramp), 100, density=True)
    low = edges[np.argmax(density.cumsum() / density.sum() > 0.4)]
    high = edges[np.flatnonzero(density[:-1] > 1.5)[-1] + 1]
    for mask, ends in (("depth", (0.1, 0.4)), ("depthhist", np.expm1([low, high]))):
        masks = jax.jit(partial(mixing.depth_mask, published(mixing.MixSettings, "mix", mask=mask)))(disparity, keys)
        thresholds = np.where(masks, disparity, 1).min((1, 2))
        close([thresholds.min(), thresholds.max()], ends, atol=0.01)


def test_the_ring_of_images_spans_the_devices():
    x = np.arange(6).reshape(2, 3)
    np.testing.assert_array_equal(jax.vmap(lambda x: mixing.next_examples(x, "d"), axis_name="d")(x), (x + 1) % 6)


@given(st.floats(-0.25, 0.25), st.floats(0.15, 1.15))
def test_hue_and_blur_are_those_of_scipy(turns, sigma):
    image = np.tile(LABELS["images"][0], (3, 3, 1))
    close(jax.jit(augment.rotate_hue)(image, turns), hsv2rgb((rgb2hsv(image) + [turns, 0, 0]) % [1, 2, 2]), atol=1e-4)  # noqa: RUF005
    expected = gaussian_filter(image, sigma, mode="mirror", radius=3, axes=(0, 1))
    close(jax.jit(augment.gaussian_blur)(image[None], sigma)[0], expected)


def test_the_scores():
    matrix = metrics.confusion_matrix(LABELS["labels"], LABELS["prediction"], 5)
    np.testing.assert_array_equal(matrix, LABELS["confusion"])
    close(metrics.per_class_scores(matrix)["iou"], LABELS["class_iou"])
    scores = metrics.segmentation_scores(matrix)
    close([scores[name] for name in ("accuracy", "class_accuracy", "weighted_iou", "miou")], LABELS["scores"])


def test_the_published_decoder_and_its_maps_at_any_size():
    config = jaxtrain.load_config("segdepth:published,depth1")
    shapes = variable_shapes(unresolved_task(config))
    depth_params = [x for name, x in shapes["params"].items() if name.startswith("depth.")]
    assert sum(x.size for x in jax.tree.leaves(depth_params)) == 22_066_628
    outputs, _ = jax.eval_shape(
        partial(run_inference, ModelSettings.from_config(config)), shapes, np.zeros((1, 50, 70, 3), np.float32)
    )
    assert outputs.features.shape == (1, 4, 5, 2048)
    assert [x.shape[1:3] for x in outputs.disparities] == [(50, 70), (25, 35), (13, 18), (7, 9)]
