"""SAM 2.1's tensors, the files that hold them, and its optimiser."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

from jaxtrain import load_config
from jaxtrain.cli import main
from jaxtrain.config.migrations import migrate_config
from jaxtrain.engine.optim.optimizer import OptimizerSettings, lr_scale_and_decay
from jaxtrain.engine.optim.schedules import make_schedule
from jaxtrain.recipes.vos.sam2.model import ARCHITECTURES, Sam2
from jaxtrain.recipes.vos.sam2.published import hub_name, published_variables
from jaxtrain.trees import named_leaves
from jaxtrain.weights.files import read_pretrained
from jaxtrain.weights.torch_layout import to_torch, torch_name
from tests.recipes.vos.sam2.original import TINY, shapes_of, tiny_variables
from tests.support import assert_same_bits, named_noise, reference, start

NAMES = reference("sam2/names.json")
MICRO = Sam2(ARCHITECTURES["micro"])


@pytest.mark.parametrize(
    "size", ["tiny", *(pytest.param(x, marks=pytest.mark.slow) for x in ("small", "base_plus", "large"))]
)
def test_tensors_have_the_hubs_names_and_shapes(size):
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, bool), shapes_of(Sam2(ARCHITECTURES[size])))
    shapes = {name: list(tensor.shape) for name, tensor in to_torch(zeros).items()}
    assert shapes == reference(f"sam2/shapes/{size.replace('_', '-')}.json")


def test_the_authors_names_become_the_hubs():
    whole_tensors = {name: hub for name, hub in NAMES.items() if "point_embeddings" not in name}
    assert {name: hub_name(name) for name in whole_tensors} == whole_tensors


@pytest.mark.slow
def test_a_file_in_the_authors_format_loads(tmp_path):
    torch = pytest.importorskip("torch")
    tensors = to_torch(tiny_variables())
    theirs = {name: torch.tensor(tensors[hub]) for name, hub in NAMES.items()}
    for row in range(4):
        name = f"sam_prompt_encoder.point_embeddings.{row}.weight"
        theirs[name] = theirs[name][row : row + 1].clone()
    torch.save({"model": theirs}, tmp_path / "tiny.pt")
    assert_same_bits(published_variables(str(tmp_path / "tiny.pt"), shapes_of(TINY)), tiny_variables())


@pytest.mark.slow
def test_an_export_needs_no_run_and_equals_the_hubs_file(tmp_path):
    tiny_variables()
    assert main(["--mode=export", "--config=vos:sam2_tiny", f"--output={tmp_path}/model.safetensors"]) == 0
    published = read_pretrained(load_config("vos:sam2_tiny").model.pretrained)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "model.safetensors"), published)


@pytest.mark.parametrize("flag", ["--weights", "--config.model.pretrained"])
def test_weights_of_sam_2_0_are_refused(flag, tmp_path, capsys):
    newer = ("occlusion", "temporal_positional_encoding_projection")
    tensors = {name: tensor for name, tensor in named_noise(shapes_of(MICRO)).items() if not name.startswith(newer)}
    safetensors.numpy.save_file(tensors, tmp_path / "old.safetensors")
    assert main(["--mode=eval", "--config=vos:sam2_smoke", f"{flag}={tmp_path}/old.safetensors"]) == 2
    assert "SAM 2.0" in capsys.readouterr().err


def test_a_size_must_be_a_multiple_of_32(capsys):
    assert main(["--mode=eval", "--config=vos:sam2_tiny", "--config.model.image_size=500"]) == 2
    assert "Use 480 or 512" in capsys.readouterr().err


@pytest.mark.slow
def test_an_unreachable_hub_names_the_remedy(tmp_path):
    flags = ["--mode=export", "--config=vos:sam2_tiny", f"--output={tmp_path}/model.safetensors"]
    process = start(*flags, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "cache"))
    assert "--config.model.pretrained=FILE" in process.communicate()[1]
    assert process.returncode == 2


def test_each_tensor_has_the_originals_learning_rate_and_decay():
    expected = reference("sam2/train.npz")
    settings = OptimizerSettings.from_config(load_config("vos:sam2_tiny,mose", {"steps": 1000}))
    rows = {name: row for row, name in enumerate(expected["names"])}
    schedules = {}
    for name, parameter in named_leaves(shapes_of(TINY)["params"]).items():
        scale, decay = lr_scale_and_decay(settings, name, parameter)
        if scale not in schedules:
            schedules[scale] = make_schedule(settings.schedule, settings.lr, 1000, scale)(1000 * expected["progress"])
        row = rows[torch_name(f"params.{name}")]
        assert_allclose(schedules[scale], expected["lr"][:, row], 1e-6, err_msg=name)
        assert decay == expected["weight_decay"][row], name


def test_a_saved_config_gets_no_keys_of_the_other_family():
    for preset in ("sam2_tiny,finetune", "r18_deaott,small"):
        saved = json.loads(json.dumps(load_config(f"vos:{preset}").to_dict()))
        assert migrate_config(saved).to_dict() == saved
