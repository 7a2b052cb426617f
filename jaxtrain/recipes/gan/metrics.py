"""The Fréchet distance between two sets of images, and the networks that extract their features."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.data.ragged import pad_batch
from jaxtrain.errors import UsageError
from jaxtrain.nn.backbones.inception import FID_CLASSES, FidInception
from jaxtrain.nn.classifier import Classifier
from jaxtrain.nn.conv import conv2d
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.recipes.gan.pictures import to_rgb
from jaxtrain.trees import Variables
from jaxtrain.weights.files import read_pretrained, read_tensors
from jaxtrain.weights.torch_layout import from_torch

Extractor = Callable[[Array], Array]  # Maps RGB images in [0, 1], (B, H, W, 3), to features (B, D).
_RANDOM_NETWORK_CHANNELS = (3, 32, 64, 128)
_RESNET18_WEIGHTS = "timm/resnet18.a1_in1k"


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the Fréchet distance between the Gaussians fitted to features (N, D) and (M, D).

    With the covariances factored as A'A and B'B, the trace of their product's square root is the nuclear norm of AB'.
    Unlike a matrix square root, that stays exact when there are fewer images than features.
    """
    first = np.asarray(first, np.float64)
    second = np.asarray(second, np.float64)
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return np.nan
    a = _covariance_factor(first)
    b = _covariance_factor(second)
    covariance_term = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    mean_term = np.square(first.mean(0) - second.mean(0)).sum()
    return max(0.0, float(mean_term + covariance_term))


def _covariance_factor(features: np.ndarray) -> np.ndarray:
    """Returns a matrix R for which R'R is the sample covariance of the features (N, D)."""
    return np.asarray(np.linalg.qr((features - features.mean(0)) / np.sqrt(len(features) - 1), mode="r"))


def _random_extractor() -> Extractor:
    """Builds an untrained network, which needs no download and responds mostly to colour and texture."""
    rng = np.random.RandomState(0)  # NumPy guarantees a stable stream only for this legacy generator.
    kernels = []
    for in_channels, out_channels in pairwise(_RANDOM_NETWORK_CHANNELS):
        he_std = np.sqrt(2 / (4 * 4 * in_channels))
        kernels.append(rng.normal(0, he_std, (4, 4, in_channels, out_channels)).astype(np.float32))

    def extract(images: Array) -> Array:
        x = 4 * jax.image.resize(images, (len(images), 64, 64, 3), "bilinear") - 2
        layer_means = []
        for kernel in kernels:
            x = jax.nn.relu(conv2d(x, jnp.asarray(kernel), stride=2))
            layer_means.append(x.mean((1, 2)))
        return jnp.concatenate(layer_means, axis=1)

    return jax.jit(extract)


def _resnet18_extractor() -> Extractor:
    model = Classifier("resnet18", 1000)
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    tensors = read_pretrained(_RESNET18_WEIGHTS, "test.extractor", "Pass --config.test.extractor=random.")

    def extract(variables: Variables, images: Array) -> Array:
        resized = jax.image.resize(images, (len(images), 224, 224, 3), "bilinear")
        _, hidden = model.apply(variables, imagenet_normalise(255 * resized))
        return hidden  # type: ignore[return-value]

    return partial(jax.jit(extract), jax.device_put(from_torch(shapes, tensors, _RESNET18_WEIGHTS)))


def _inception_extractor(path: Path) -> Extractor:
    tensors = read_tensors(path)
    if len(tensors.get("fc.weight", ())) != FID_CLASSES:
        raise UsageError(
            f"test.inception={path} does not have the {FID_CLASSES} outputs of the network that defines FID. Give "
            "pytorch-fid's pt_inception-2015-12-05-6726825d.pth; torchvision's weights are other ones."
        )
    model = FidInception()
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    return partial(jax.jit(model.apply), jax.device_put(from_torch(shapes, tensors, str(path))))


_EXTRACTORS = {"random": _random_extractor, "resnet18": _resnet18_extractor}


def extractor_factory(test: ConfigDict) -> Callable[[], Extractor]:
    """Returns the function that builds the feature extractor. No weights are read until it is called."""
    if test.inception:
        return partial(_inception_extractor, Path(test.inception).expanduser())
    return load_function("test.extractor", test.extractor, _EXTRACTORS)


def metric_name(test: ConfigDict) -> str:
    """Returns the score's name, which is `fid` only with the standard Inception network."""
    return "fid" if test.inception else f"frechet_{test.extractor.rpartition(':')[2]}"


def extract_features(extractor: Extractor, images: Iterable[np.ndarray], batch_size: int) -> np.ndarray:
    """Returns the features (N, D) of uint8 images (H, W, C)."""
    rgb_images = map(to_rgb, images)
    features = []
    while batch := list(islice(rgb_images, batch_size)):
        inputs = pad_batch(np.stack(batch), batch_size) / np.float32(255)
        features.append(np.asarray(extractor(jnp.asarray(inputs)))[: len(batch)])
    return np.concatenate(features)
