"""The Fréchet distance between two sets of images, on the features of a network."""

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
from jaxtrain.data.ragged import filled
from jaxtrain.errors import UsageError
from jaxtrain.nn.backbones.inception import FID_CLASSES, FidInception
from jaxtrain.nn.classifier import Classifier
from jaxtrain.nn.conv import conv2d
from jaxtrain.nn.imagenet import normalised
from jaxtrain.recipes.gan.pictures import on_white
from jaxtrain.weights.files import read_pretrained, read_tensors
from jaxtrain.weights.torch_layout import from_torch

Extractor = Callable[[Array], Array]  # RGB in [0, 1] (B, H, W, 3) -> features (B, D).
_RANDOM_WIDTHS = (3, 32, 64, 128)


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between the Gaussians fitted to features (N, D) and (M, D).

    With covariances A'A and B'B, the trace of their product's root is the sum of the singular values of AB'. That
    stays exact where there are fewer images than features.
    """
    sets = [np.asarray(x, np.float64) for x in (first, second)]
    if not all(np.isfinite(x).all() for x in sets):
        return np.nan
    a, b = (np.asarray(np.linalg.qr((x - x.mean(0)) / np.sqrt(len(x) - 1), mode="r")) for x in sets)
    spread = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return max(0.0, float(np.square(sets[0].mean(0) - sets[1].mean(0)).sum() + spread))


def _random() -> Extractor:
    """An untrained network, which needs no download and sees mostly colour and texture."""
    rng = np.random.RandomState(0)  # The one generator whose stream NumPy never changes.
    shapes = [(4, 4, *pair) for pair in pairwise(_RANDOM_WIDTHS)]
    kernels = [rng.normal(0, np.sqrt(2 / np.prod(shape[:3])), shape).astype(np.float32) for shape in shapes]

    def features(images: Array) -> Array:
        x, means = 4 * jax.image.resize(images, (len(images), 64, 64, 3), "bilinear") - 2, []
        for kernel in kernels:
            x = jax.nn.relu(conv2d(x, jnp.asarray(kernel), stride=2))
            means.append(x.mean((1, 2)))
        return jnp.concatenate(means, axis=1)

    return jax.jit(features)


def _resnet18() -> Extractor:
    model, source = Classifier("resnet18", 1000), "timm/resnet18.a1_in1k"
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))

    def features(variables: dict, images: Array) -> Array:
        resized = jax.image.resize(images, (len(images), 224, 224, 3), "bilinear")
        return model.apply(variables, normalised(255 * resized))[1]  # type: ignore[return-value]

    tensors = read_pretrained(source, "test.extractor", "Pass --config.test.extractor=random.")
    return partial(jax.jit(features), jax.device_put(from_torch(shapes, tensors, source)))


def _inception(path: Path) -> Extractor:
    tensors, model = read_tensors(path), FidInception()
    if len(tensors.get("fc.weight", ())) != FID_CLASSES:
        raise UsageError(
            f"test.inception={path} does not have the {FID_CLASSES} outputs of the network that defines FID. Give "
            "pytorch-fid's pt_inception-2015-12-05-6726825d.pth; torchvision's weights are other ones."
        )
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    return partial(jax.jit(model.apply), jax.device_put(from_torch(shapes, tensors, str(path))))


_EXTRACTORS = {"random": _random, "resnet18": _resnet18}


def extractor_builder(test: ConfigDict) -> Callable[[], Extractor]:
    if test.inception:
        return partial(_inception, Path(test.inception).expanduser())
    return load_function("test.extractor", test.extractor, _EXTRACTORS)


def metric_name(test: ConfigDict) -> str:
    """Only the standard network's distance is called FID."""
    return "fid" if test.inception else f"frechet_{test.extractor.rpartition(':')[2]}"


def features_of(extractor: Extractor, images: Iterable[np.ndarray], batch_size: int) -> np.ndarray:
    """Images, uint8 (H, W, C), -> (N, D)."""
    remaining, parts = map(on_white, images), []
    while batch := list(islice(remaining, batch_size)):
        pixels = filled(np.stack(batch), batch_size)
        parts.append(np.asarray(extractor(jnp.asarray(pixels / np.float32(255))))[: len(batch)])
    return np.concatenate(parts)
