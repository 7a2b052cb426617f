from pathlib import Path

import cv2
import jax
import numpy as np
import pytest

from jaxtrain.data.images import read_frame
from jaxtrain.errors import UsageError
from jaxtrain.nn.backbones.resnet import ResNet
from jaxtrain.weights.files import read_pretrained, read_tensors, to_safetensors
from jaxtrain.weights.torch_layout import from_torch, to_torch
from tests.support import real_data

VARIABLES = {
    "params": {"conv": {"kernel": np.arange(24.0).reshape(1, 2, 3, 4)}, "fc": {"kernel": np.arange(6.0).reshape(2, 3)}},
    "constants": {"bn": {"scale": np.ones(4), "var": np.ones(4)}},
}


def test_a_round_trip_through_pytorchs_names_and_layouts(tmp_path):
    (tmp_path / "w.safetensors").write_bytes(to_safetensors(to_torch(VARIABLES), {}))
    tensors = read_tensors(tmp_path / "w.safetensors")
    shapes = {"conv.weight": (4, 3, 1, 2), "fc.weight": (3, 2), "bn.weight": (4,), "bn.running_var": (4,)}
    assert {name: tensor.shape for name, tensor in tensors.items()} == shapes
    np.testing.assert_equal(from_torch(VARIABLES, tensors, "file"), VARIABLES)


def test_missing_and_misshaped_tensors_are_named_together():
    tensors = to_torch(VARIABLES) | {"fc.weight": np.ones((2, 3))}
    del tensors["bn.weight"]
    with pytest.raises(UsageError, match=r"file .* Missing tensors: bn.weight.*fc.weight is \(2, 3\), not \(3, 2\)"):
        from_torch(VARIABLES, tensors, "file")


def test_another_kind_of_file_is_refused():
    with pytest.raises(UsageError, match=r"test_weights.py as a safetensors file"):
        read_tensors(Path(__file__))


@pytest.mark.parametrize(
    ("name", "network"), [("resnet18", ResNet((2, 2, 2, 2))), ("resnet50", ResNet((3, 4, 6, 3), bottleneck=True))]
)
def test_hub_weights_recognise_a_black_swan(name, network):
    frame = read_frame(real_data("DAVIS") / "JPEGImages/480p/blackswan/00000.jpg")
    try:
        tensors = read_pretrained(f"timm/{name}.a1_in1k")
    except UsageError:
        pytest.skip("needs the Hugging Face hub")
    image = (cv2.resize(frame[:, 100:580], (224, 224), interpolation=cv2.INTER_AREA) / 255 - 0.45) / 0.225
    images = image[None].astype(np.float32)
    variables = from_torch(jax.eval_shape(network.init, jax.random.key(0), images), tensors, name)
    pooled = np.mean(jax.jit(network.apply)(variables, images)[-1], axis=(0, 1, 2))
    assert np.argmax(tensors["fc.weight"] @ pooled + tensors["fc.bias"]) == 100  # ImageNet's "black swan".
