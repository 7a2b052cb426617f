"""The losses, the data and the commands."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.engine.build import build
from jaxtrain.recipes.gan import augment, losses
from jaxtrain.recipes.gan.data import SquareImages
from jaxtrain.recipes.gan.penalty import drop_if_not_finite
from jaxtrain.recipes.gan.predict import slerp
from jaxtrain.runtime import run_once
from jaxtrain.trees import named_leaves
from tests.engine.stepping import stepper
from tests.support import read_rows

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
IMAGE = RNG.uniform(0.1, 1, (16, 16, 3)).astype(np.float32)


def versions(kind):
    keys = jax.random.split(jax.random.key(0), 400)
    return np.asarray(jax.jit(jax.vmap(augment.AUGMENTATIONS[kind], (0, None)))(keys, IMAGE))


def test_translation_shifts_by_up_to_an_eighth():
    framed = np.pad(IMAGE, ((2, 2), (2, 2), (0, 0)))
    expected = {framed[top : top + 16, left : left + 16].tobytes() for top in range(5) for left in range(5)}
    assert {image.tobytes() for image in versions("translation")} == expected


def test_cutout_blanks_a_square_of_half_the_side_anywhere():
    blank = (versions("cutout") == 0).all(-1)
    assert set(blank.any(1).sum(1)) == set(blank.any(2).sum(1)) == {4, 5, 6, 7, 8}
    assert (blank.sum((1, 2)) == blank.any(1).sum(1) * blank.any(2).sum(1)).all()


@pytest.mark.parametrize(("kind", "axis"), [("offset_h", 1), ("offset_v", 0)])
def test_offsets_roll_by_even_amounts(kind, axis):
    assert {x.tobytes() for x in versions(kind)} == {np.roll(IMAGE, by, axis).tobytes() for by in range(0, 16, 2)}


def test_colour_moves_the_brightness_by_up_to_a_half():
    shifts = versions("color").mean((1, 2, 3)) - IMAGE.mean()
    assert (shifts.min(), shifts.max()) == pytest.approx((-0.5, 0.5), abs=0.02)


def test_one_draw_decides_for_the_whole_batch():
    def changed(key):
        images = augment.augment_batch(jnp.stack([IMAGE] * 3), ["cutout"], 0.3, jax.random.split(key, 3), key)
        return (images != IMAGE).any((1, 2, 3)).mean()

    shares = np.asarray(jax.jit(jax.vmap(changed))(jax.random.split(jax.random.key(0), 500)))
    assert set(shares) == {0, 1}
    assert shares.mean() == pytest.approx(0.3, abs=0.06)


@given(st.integers(1, 10), st.integers(0, 99))
def test_top_k_is_the_mean_of_the_lowest_scores(count, seed):
    scores = np.random.default_rng(seed).standard_normal(10)
    for share in (count / 10, count / 10 - 0.09):
        found = losses.mean_of_lowest(jnp.asarray(scores), jnp.float32(share), None)
        assert found == pytest.approx(np.sort(scores)[:count].mean(), abs=1e-5)


@pytest.mark.parametrize(("x", "scaled", "gradient"), [(4.0, False, 1.25), (-4.0, False, 1.0), (-4.0, True, np.nan)])
def test_a_penalty_that_is_not_finite_is_left_out_unless_it_was_scaled(x, scaled, gradient):
    np.testing.assert_array_equal(jax.grad(lambda x: x + drop_if_not_finite(jnp.sqrt, x, scaled)[0])(x), gradient)


def test_interpolation_passes_through_both_latents():
    start, end = RNG.standard_normal((2, 3, 8))
    np.testing.assert_allclose([slerp(start, end, x) for x in (0, 1)], [start, end], atol=1e-12)


def test_an_overflow_in_the_discriminator_skips_only_its_update():
    task, config = build(jaxtrain.load_config("gan:smoke", {"precision": "fp16", "loss_scale.initial": 16.0}))
    plan = jaxtrain.Plan.from_config(task, config)
    state = run_once(lambda: jaxtrain.init_state(plan, task.init(jax.random.key(0))))
    own = state.objectives["discriminator"]
    own = own._replace(loss_scale=own.loss_scale._replace(value=jnp.float32(2**30)))
    state = state._replace(objectives=state.objectives | {"discriminator": own})

    after, metrics = stepper(plan)(state, {"image": RNG.integers(0, 256, (4, 32, 32, 3), np.uint8)})
    before, now = named_leaves(state.variables["params"]), named_leaves(after.variables["params"])
    assert {name.partition(".")[0] for name in now if (now[name] != before[name]).any()} == {"generator"}
    assert (metrics["discriminator/skipped"], metrics["skipped"]) == (1, 0)
    assert {name: x.loss_scale.value for name, x in after.objectives.items()} == {
        "discriminator": 2**29,
        "generator": 16,
    }


@pytest.fixture
def mixed(tmp_path):
    root = tmp_path / "mixed"
    (root / "deeper").mkdir(parents=True)
    files = {
        "a.JPG": ("RGB", 90, 40),
        "b.png": ("RGBA", 33, 70),
        "deeper/c.png": ("P", 8, 8),
        "d.jpeg": ("CMYK", 50, 50),
    }
    for name, (mode, *size) in (files | {"e.png": ("LA", 32, 32), "f.webp": ("RGB", 2000, 9)}).items():
        Image.fromarray(RNG.integers(0, 256, (*size, 4), np.uint8)).convert(mode).save(root / name)
    for name in ("notes.txt", "._a.JPG", "Thumbs.db", "not an image.png"):
        (root / name).write_text("stray")
    return root


@pytest.mark.parametrize(("colours", "channels"), [("rgb", 3), ("rgba", 4), ("grey", 1)])
def test_any_size_and_mode_loads(mixed, colours, channels):
    settings = {"data.root": str(mixed), "data.colours": colours, "data.crop_chance": 0.5}
    images = SquareImages.for_training(jaxtrain.load_config("gan:smoke", settings).data)
    assert [images.example(i % 6, RNG)["image"].shape for i in range(4 * len(images))] == [(32, 32, channels)] * 24


def test_a_mixed_folder_trains_and_its_run_alone_generates(mixed, tmp_path):
    flags = ["--config=gan:smoke,sle", f"--config.data.root={mixed}", "--config.data.colours=rgba"]
    assert main([*flags, "--mode=preview", f"--output={tmp_path}/preview"]) == 0
    assert Image.open(tmp_path / "preview/augmentations.png").size == (8 * 34, 4 * 34)
    run, out = tmp_path / "run", tmp_path / "out"
    assert (
        main([*flags, f"--workdir={run}", "--config.steps=3", "--config.accumulate=2", "--config.loss.penalty=0"]) == 0
    )
    assert read_rows(run)[-1]["train/discriminator/skipped"] == read_rows(run)[-1]["train/skipped"] == 0
    assert {path.name for path in run.glob("pictures/samples/*")} == {"averaged_000003.png", "live_000003.png"}

    mixed.rename(tmp_path / "moved")
    assert main(["--mode=predict", f"--workdir={run}", f"--output={out}", "--config.test.samples=16"]) == 0
    assert Image.open(out / "grid.png").mode == "RGBA"
    with Image.open(out / "interpolation.gif") as gif:
        assert gif.info["loop"] == 0 and gif.info["duration"] % 80 == 0
    scoring = [f"--workdir={run}", f"--config.data.root={tmp_path}/moved", f"--output={tmp_path}/scores.json"]
    assert main(["--mode=score", f"--input={out}/samples", *scoring]) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["frechet_random"] == pytest.approx(read_rows(run)[-1]["eval/frechet_random"], rel=1e-4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.root=EMPTY", "holds no images"),
        ("data.size=48", "power of two"),
        ("data.size=2048", "power of two"),
        ("augment.kinds=colour", "color"),
        ("test.inception=EMPTY/none.safetensors", "none.safetensors"),
    ],
)
def test_bad_input_is_named_before_training(tmp_path, capsys, setting, message):
    setting = setting.replace("EMPTY", str(tmp_path))
    assert main(["--config=gan:smoke", f"--workdir={tmp_path}/run", f"--config.{setting}"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run/config.json").exists()
