"""What a researcher hands to the recipe, and what it hands back."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain import UsageError
from jaxtrain.engine.build import make_loader
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.engine.step.train_step import make_context
from tests.recipes.vos.colours import clip_frames, truth, write_clip

COLOUR_FAMILY = {"model.family": "tests.recipes.vos.colours:colour_family"}


def videos(data, split):
    """Object 2 is first labelled in frame 2, and object 1 turns black in frame 4."""
    frames, masks = np.array(clip_frames()), {time: truth(time) * (truth(time) <= 1 + (time >= 2)) for time in range(6)}
    frames[4][truth(4) == 1] = 0
    return [jaxtrain.make_video(split, frames, masks)]


def test_own_videos_are_sampled_and_scored_frame_by_frame():
    settings = {"data.videos": f"{__file__}:videos"}
    example = (
        jaxtrain.make_task(jaxtrain.load_config("vos:smoke", settings)).source().example(0, np.random.default_rng(0))
    )
    assert example["frames"].shape == (2, 33, 33, 3)
    result = jaxtrain.evaluate(config="vos:smoke", overrides=settings | COLOUR_FAMILY)
    assert result.timelines == {"val": {"object 1": ([1, 3, 4], [1, 1, 0]), "object 2": ([3, 4], [1, 1])}}
    assert result.on_training_data is False
    assert jaxtrain.evaluate(
        config="vos:smoke", overrides=settings | COLOUR_FAMILY | {"data.split": "train"}
    ).on_training_data


@pytest.mark.parametrize(
    ("frames", "masks", "message"),
    [
        (clip_frames(), [truth(0)], "6 frames and 1 masks"),
        (np.array(clip_frames()) / 255, {0: truth(0)}, "Frame 0 of a must be RGB uint8"),
        (clip_frames(), {0: truth(0).astype(int) * 300}, "Mask 0 of a must be .* ids from 0 to 255"),
    ],
)
def test_a_wrong_video_is_named(frames, masks, message):
    with pytest.raises(UsageError, match=message):
        jaxtrain.make_video("a", frames, masks).mask(0)


def test_predict_is_a_python_call(tmp_path):
    write_clip(tmp_path / "clip")
    folder = jaxtrain.predict(
        "", "vos:smoke", COLOUR_FAMILY, input=tmp_path / "clip", points=[(2, 6)], output=tmp_path / "out"
    )
    assert len(list(folder.glob("*.png"))) == 6


def flat_encoder(config):
    return nn.Sequential([lambda images, keys: [images] * 3])


def test_an_encoder_with_wrong_strides_is_refused():
    task = jaxtrain.make_task(jaxtrain.load_config("vos:smoke", {"model.encoder": f"{__file__}:flat_encoder"}))
    with pytest.raises(UsageError, match=r"at most \(5, 5\), and it gave \[\(33, 33\)"):
        variable_shapes(task)


@pytest.mark.parametrize(
    ("preset", "logits", "features"),
    [("smoke", (4, 2, 5, 33, 33), (4, 2, 3, 3)), ("sam2_smoke", (4, 2, 2, 32, 32), (4, 2, 2, 2))],
)
def test_the_loss_has_the_documented_outputs(preset, logits, features):
    config = jaxtrain.load_config(f"vos:{preset}")
    task = jaxtrain.make_task(config)
    plan, batch = jaxtrain.Plan.from_config(task, config), next(make_loader(task, config).batches()).arrays

    def outputs(variables, batch):
        context = make_context(plan, jaxtrain.init_state(plan, variables), batch, task.phase(0), None)
        return task.objectives["segment"].loss(variables, batch, context).outputs

    shapes = jax.eval_shape(outputs, variable_shapes(task), batch)
    assert (shapes["logits"].shape, shapes["features"].shape[:4]) == (logits, features)
