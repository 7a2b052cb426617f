"""The network beside the original's, and reading its files."""

from functools import partial

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxtrain
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.recipes.track import model
from jaxtrain.recipes.track.history import HistoryAttention, features_at
from jaxtrain.recipes.track.pretrained import load_pretrained_backbone
from jaxtrain.trees import named_leaves
from jaxtrain.weights.files import to_safetensors
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import from_torch, to_torch
from tests.support import named_noise, original_tensors, reference

DLA = reference("track/dla34.npz")


def settings_of(spec, overrides):
    return model.ModelSettings.from_config(jaxtrain.load_config(spec, overrides))


def shapes_of(spec, overrides=None):
    return variable_shapes(unresolved_task(jaxtrain.load_config(spec, overrides)))


@pytest.mark.parametrize(("preset", "count"), [("mot17", 19_955_755), ("centerfusion", 21_402_320)])
def test_parameter_counts(preset, count):
    assert sum(x.size for x in jax.tree.leaves(shapes_of(f"track:{preset}")["params"])) == count


@pytest.mark.parametrize(("mode", "tolerance"), [("eval", 1e-4), ("train", 2e-3)])
def test_dla34_gives_the_originals_outputs(mode, tolerance):
    tensors, rng = original_tensors(DLA["keys"], DLA["shapes"]), np.random.RandomState(5)
    variables = from_torch(shapes_of("track:mot17"), tensors, "")
    assert to_torch(variables).keys() == tensors.keys()
    frames = (rng.standard_normal((2, 3, 64, 96)).transpose(0, 2, 3, 1) for _ in range(2))
    inputs = dict(
        zip(("image", "pre_img"), (255 * (x * model.BGR_STD + model.BGR_MEAN)[..., ::-1] for x in frames), strict=True)
    )
    inputs["pre_hm"] = rng.uniform(0, 1, (2, 1, 64, 96)).transpose(0, 2, 3, 1)

    @jax.jit
    def everywhere(variables, inputs):
        network = model.CenterTrack(settings_of("track:mot17", {"precision": "fp32"}))
        [outputs], _ = network.apply(variables, inputs, mutable=["batch_stats"] * (mode == "train"))
        return outputs.heatmaps | outputs.at(np.tile(np.arange(16 * 24), (2, 1)))

    for head, x in everywhere(variables, inputs).items():
        np.testing.assert_allclose(
            x.reshape(2, 16, 24, -1).transpose(0, 3, 1, 2), DLA[f"{mode}_{head}"], atol=tolerance
        )


def test_history_attention_matches_and_passes_over_padding():
    values = reference("track/history_attention.npz")
    features, objects = values["features"].transpose(0, 2, 3, 1), values["objects"].reshape(2, 6, 8)
    inputs = features, np.tile(objects, (1, 2, 1)), np.tile(np.arange(12) < 6, (2, 1))
    tensors = {".".join(name.rsplit("_", 1)): x for name, x in values.items()}
    variables = from_torch(jax.eval_shape(HistoryAttention().init, jax.random.key(0), *inputs), tensors, "")
    attended = jax.jit(HistoryAttention().apply)(variables, *inputs)
    np.testing.assert_allclose(attended.transpose(0, 3, 1, 2), values["out"], rtol=1e-4, atol=1e-5)


def test_history_reads_the_nearest_cell_inside_the_map():
    centres = np.array([[[0.5, 1.5], [-3, 0], [9, 9]]])
    assert jax.jit(features_at)(np.arange(12).reshape(1, 3, 4, 1), centres).ravel().tolist() == [8, 0, 11]


def test_earlier_frames_leave_the_running_statistics_alone():
    settings = settings_of("track:smoke,history", {"model.node": "conv", "model.history.frames": 1})
    shapes, rng = jax.eval_shape(partial(model.init_variables, settings), jax.random.key(0)), np.random.default_rng(0)
    variables, inputs = jax.tree.map(
        lambda x: rng.random(x.shape, np.float32), (shapes, model.dummy_inputs(settings, 16, 16))
    )
    updated = jax.jit(lambda x: model.CenterTrack(settings).apply(variables, x, mutable="batch_stats")[1])
    plain, earlier, current = (
        named_leaves(jax.device_get(updated(inputs | {name: 255 * inputs[name] for name in names})))
        for names in ([], ["history_images"], ["image"])
    )
    np.testing.assert_equal(earlier, plain)
    assert not all(np.array_equal(current[name], x) for name, x in plain.items())


def loaded(spec, file, overrides=None, starting=True):
    task = unresolved_task(jaxtrain.load_config(spec, overrides))
    replaceable = task.replaceable_tensors if starting else ()
    return named_leaves(Weights(file).load(variable_shapes(task), {}, replaceable, task.adapt_tensors)[0])


def test_the_originals_checkpoint_loads_with_its_classifier_and_a_forks_roots(tmp_path):
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    tensors = named_noise(shapes_of("track:smoke"))
    roots = {name: name.replace("base.", "backbone.").replace("dla_up.", "neck.dla_up.") for name in tensors}
    state = {f"module.{roots[name]}": torch.tensor(x) for name, x in tensors.items()}
    torch.save({"epoch": 70, "state_dict": state | {"module.base.fc.bias": torch.zeros(9)}}, tmp_path / "a.pth")
    np.testing.assert_equal(to_torch(loaded("track:smoke", tmp_path / "a.pth", starting=False)), tensors)


def test_fine_tuning_names_what_does_not_fit_and_other_modes_refuse_it(tmp_path, caplog):
    file, other = tmp_path / "a.safetensors", {"model.heads": ["ltrb", "ddd", "velocity"], "data.classes": ["a", "b"]}
    safetensors.numpy.save_file(tensors := named_noise(shapes_of("track:smoke", other)), file)
    variables = loaded("track:smoke,fusion", file, {"model.radar.widen": True})
    for name in ("hm.2.weight", "tracking.0.weight", "base.pre_hm_layer.0.weight", "dep_sec.6.bias", "ltrb.0.weight"):
        assert name in caplog.text
    assert "params.hm.0.kernel" in variables
    np.testing.assert_equal(
        variables["params.velocity.0.kernel"][:, :, :8], tensors["velocity.0.weight"].transpose(2, 3, 1, 0)
    )
    with pytest.raises(jaxtrain.UsageError, match="does not fit the model"):
        loaded("track:smoke", file, starting=False)


def test_an_imagenet_backbone_leaves_the_further_stems_alone(tmp_path):
    shapes, file = shapes_of("track:smoke"), tmp_path / "dla.safetensors"
    own = {name[5:]: x for name, x in named_noise(shapes).items() if name.startswith("base.") and ".pre_" not in name}
    safetensors.numpy.save_file(own, file)
    np.testing.assert_equal(
        to_torch(load_pretrained_backbone("", str(file), shapes)), {f"base.{k}": x for k, x in own.items()}
    )


@pytest.mark.parametrize("node", ["conv", "dcn", "gcn"])
@pytest.mark.parametrize("recipe", ["smoke", "quick"])
def test_every_neck_has_the_kernel_that_gradnorm_reads(recipe, node):
    settings = settings_of(f"track:{recipe}", {"model.node": node})
    shapes = jax.eval_shape(partial(model.init_variables, settings), jax.random.key(0))
    assert settings.last_shared_kernel in named_leaves(shapes["params"])


def test_history_weights_are_refused_at_another_sharpness(tmp_path):
    trained = jaxtrain.load_config("track:smoke,history", {"model.history.sharpness": 0.0})
    (tmp_path / "old.safetensors").write_bytes(
        to_safetensors({}, {"producer": "jaxtrain", "config": trained.to_json(), "format_version": "2"})
    )
    with pytest.raises(jaxtrain.UsageError, match=r"was trained with model\.history\.sharpness=0"):
        jaxtrain.evaluate(tmp_path / "old.safetensors", config="track:smoke,history")
