"""The shared backbones: against their PyTorch models, and inside every vision recipe."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.config.pretrained import PRETRAINED
from jaxtrain.config.settings import settings_from
from jaxtrain.engine.build import build
from jaxtrain.engine.initialize import load_variables, variable_shapes
from jaxtrain.engine.optim.schedules import ScheduleSettings, make_schedule
from jaxtrain.nn.backbones.pyramid import pyramid
from jaxtrain.nn.backbones.registry import BACKBONES
from jaxtrain.trees import named_leaves, with_leaves
from jaxtrain.weights.backbones import backbone_variables, pretrained_backbone
from jaxtrain.weights.files import to_safetensors
from jaxtrain.weights.selection import Weights
from tests.support import named_noise, read_rows, reference

KEY = jax.random.key(0)
# For each recipe: a small config, and the keys that name its backbone.
RECIPES = {
    "classify": ("classify:smoke", ["model.name"], {}),
    "invert": ("invert:smoke", ["classifier.model.name"], {}),
    "detect": ("detect:smoke", ["model.backbone"], {"optimizer.frozen": []}),
    "track": ("track:smoke", ["model.backbone"], {"model.node": "conv"}),
    "segdepth": ("segdepth:smoke", ["model.name"], {}),
    "vos": ("vos:smoke", ["model.encoder"], {"model.aligned": False, "data.crop": 32}),
}
OWN_BACKBONE = """
import flax.linen as nn

class Net(nn.Module):
    norm: object

    @nn.compact
    def __call__(self, images, keys):
        fine = self.norm()(nn.Conv(8, (3, 3), 4)(images))
        return [fine, nn.Conv(8, (3, 3), 4)(fine)]

def build(norm):
    return Net(norm)
"""


def config_with(recipe, backbone):
    spec, keys, settings = RECIPES[recipe]
    brief = {"steps": 2, "log_every": 1, "eval_every": -1, "picture_every": -1}
    return jaxtrain.load_config(spec, brief | settings | dict.fromkeys(keys, backbone))


def from_the_hub(load):
    try:
        return load()
    except jaxtrain.UsageError as error:
        if "Cannot get" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["resnet18", "resnet50", "mobilenetv2", "dinov2", "dinov2_base", "hiera"])
def test_hub_weights_give_the_maps_of_their_pytorch_model(preset):
    images = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32).transpose(0, 2, 3, 1)
    backbone = BACKBONES[PRETRAINED[preset].backbone]
    module = backbone.build()
    shapes = jax.eval_shape(module.init, KEY, images)
    loaded = from_the_hub(lambda: pretrained_backbone(backbone.weights, "", PRETRAINED[preset].weights, shapes))
    expected = {name: values for name, values in reference("backbones.npz").items() if name.startswith(f"{preset}/")}
    maps = jax.jit(module.apply)(with_leaves(shapes, loaded), images)
    for x, values in zip(maps, expected.values(), strict=True):
        np.testing.assert_allclose(np.ravel(x)[:: x.size // 500 | 1], values, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
def test_every_backbone_gives_every_stride_at_any_size(name):
    for strides in ((2, 4, 8, 16, 32), (4, 8, 16, 16)):

        def maps(images, strides=strides):
            module = BACKBONES[name].dense_module(strides[-1])
            return module.init_with_output(KEY, images, method=partial(pyramid, strides=strides))[0]

        shapes = jax.eval_shape(maps, np.zeros((1, 70, 97, 3), np.float32))
        assert [x.shape[1:3] for x in shapes] == [(-(-70 // stride), -(-97 // stride)) for stride in strides]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_users_backbone_takes_two_steps_in_every_recipe(recipe, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_BACKBONE)
    jaxtrain.train(config_with(recipe, f"{tmp_path}/mine.py:build"), tmp_path / "run")
    assert [row["train/skipped"] for row in read_rows(tmp_path / "run")] == [0, 0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", BACKBONES)
def test_every_backbone_takes_two_steps_in_every_recipe(name, recipe, tmp_path):
    jaxtrain.train(config_with(recipe, name), tmp_path)
    assert [row["train/skipped"] for row in read_rows(tmp_path)] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["classify:{},finetune", "detect:{}", "track:{}"])
@pytest.mark.parametrize("preset", ["resnet18", "mobilenetv2", "dinov2", "hiera"])
def test_a_preset_loads_its_weights_and_freezes_layers_that_exist(spec, preset):
    task, config = build(jaxtrain.load_config(spec.format(preset)))
    shapes = variable_shapes(task)
    assert len(from_the_hub(lambda: task.pretrained(shapes))) > 50
    [objective] = task.objectives.values()
    frozen = [name for name in named_leaves(shapes["params"]) if not objective.trains(name)]
    assert len(frozen) >= len(config.optimizer.frozen) > 0


@pytest.mark.parametrize(
    ("saved", "message"), [("resnet18", "Tensors that the model does not have"), ("shufflenetv2", "another kind")]
)
def test_weights_that_do_not_fit_say_so(saved, message, tmp_path, caplog):
    caplog.set_level("INFO", "jaxtrain")
    shapes = jax.eval_shape(BACKBONES[saved].build().init, KEY, np.zeros((1, 32, 32, 3)))
    (tmp_path / "other.safetensors").write_bytes(to_safetensors(named_noise(shapes), {}))
    settings = {"model.name": "resnet10", "model.pretrained": f"{tmp_path}/other.safetensors"}
    task = jaxtrain.make_task(jaxtrain.load_config("classify:smoke", settings))
    with pytest.raises(jaxtrain.UsageError, match=message):
        task.pretrained(variable_shapes(task))
    assert "starts anew" not in caplog.text


@pytest.mark.slow
def test_a_deeper_hiera_does_not_pass_for_a_smaller_one():
    def shapes(name, stride):
        return jax.eval_shape(BACKBONES[name].dense_module(stride).init, KEY, np.zeros((1, 64, 64, 3)))

    load = partial(backbone_variables, BACKBONES["hiera_tiny"].weights, shapes("hiera_tiny", 16), "", origin="file")
    assert load(tensors=named_noise(shapes("hiera_tiny", 32)))
    with pytest.raises(jaxtrain.UsageError, match=r"does not have: blocks\.12"):
        load(tensors=named_noise(shapes("hiera_small", 32)))


@pytest.mark.slow
def test_segdepths_second_stage_starts_from_its_first_with_dinov2(tmp_path):
    settings = {"model.name": "dinov2_small8", "model.pretrained": PRETRAINED["dinov2"].weights}
    first, _ = build(jaxtrain.load_config("segdepth:smoke,depth1", settings))
    (tmp_path / "first.safetensors").write_bytes(to_safetensors(named_noise(variable_shapes(first)), {}))
    second, _ = build(jaxtrain.load_config("segdepth:smoke,depth2", settings))
    weights = Weights(tmp_path / "first.safetensors")
    loaded, _ = from_the_hub(lambda: load_variables(second, weights, second.replaceable_tensors))
    anew = named_leaves(variable_shapes(second)).keys() - loaded.keys()
    assert anew
    assert all(name.startswith("fixed.imagenet.") and ".stem." in name for name in anew)


@pytest.mark.parametrize("preset", ["dinov2", "hiera"])
def test_a_transformer_starts_from_its_weights_and_at_a_low_rate(preset):
    assert jaxtrain.load_config(f"classify:{preset}").model.pretrained == PRETRAINED[preset].weights
    config = jaxtrain.load_config(f"detect:{preset}")
    settings = settings_from(ScheduleSettings, config.schedule)
    schedule = make_schedule(settings, config.optimizer.lr, config.steps, config.optimizer.groups.backbone.lr_scale, 1)
    assert schedule(config.steps // 10) == pytest.approx(2e-5, rel=0.05)


@pytest.mark.parametrize(("spec", "place"), [("detect:nano,coco", "FreeYOLO/releases"), ("track:mot17", "MODEL_ZOO")])
def test_a_preset_without_weights_says_where_its_authors_publish_them(spec, place):
    with pytest.raises(jaxtrain.UsageError, match=place):
        jaxtrain.evaluate(config=spec)
