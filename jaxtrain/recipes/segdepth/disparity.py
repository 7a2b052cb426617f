"""Stored disparity: a trained depth network's predictions, cached on disk."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from PIL import Image
from tqdm import tqdm

from jaxtrain.config.loading import flatten, with_overrides
from jaxtrain.data.images import read_frame
from jaxtrain.errors import COMMAND, UsageError, require_writable
from jaxtrain.paths import as_path
from jaxtrain.recipes.segdepth.layouts import ImageRecord
from jaxtrain.recipes.segdepth.mixing import normalise_disparity
from jaxtrain.recipes.segdepth.model import ModelSettings, init_variables, run_inference
from jaxtrain.recipes.segdepth.samples import resize_image
from jaxtrain.trees import Variables, named_leaves
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import from_torch

_ARCHITECTURE_KEYS = ("model.", "data.classes")


class DisparityCache:
    """Computes each image's disparity once, with the network in `disparity.weights`.

    Files are named by hashes of the network and of the image, so a stale one is never read.
    """

    def __init__(self, config: ConfigDict):
        if not config.disparity.weights:
            raise UsageError(
                "This method needs a depth network's disparities, and disparity.weights is empty. First run\n"
                f"    {COMMAND} --config=segdepth:SIZE,depth1 --config.data.root=VIDEO --workdir=runs/depth\n"
                "and then add --config.disparity.weights=runs/depth to this command."
            )
        weights = Weights(as_path(config.disparity.weights))
        network_config = _depth_network_config(config, weights)
        self._model = ModelSettings.from_config(network_config)
        shapes = jax.eval_shape(lambda: init_variables(self._model, jax.random.key(0)))
        self._variables = from_torch(shapes, *weights.read())

        self.digest = _network_digest(network_config, self._variables)
        if config.disparity.digest not in ("", self.digest):
            raise UsageError(f"disparity.weights={weights.path} no longer holds the weights that this run began with.")
        cache_root = Path(config.disparity.cache).expanduser()
        require_writable("disparity.cache", cache_root)
        self._folder = cache_root / self.digest

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Returns the disparity, uint8 (H, W), of an RGB uint8 image. The farthest point has 0, and the nearest 255."""
        height, width = image.shape[:2]
        image_digest = hashlib.sha256(image.tobytes()).hexdigest()[:32]
        path = self._folder / f"{width}x{height}" / f"{image_digest}.png"
        if not path.exists():
            disparity = np.asarray(255 * self._predict(image) + 0.5, np.uint8)
            path.parent.mkdir(parents=True, exist_ok=True)
            # Another process or thread may be writing the same file, so each writes its own and renames it.
            temporary = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            Image.fromarray(disparity).save(temporary, "PNG")
            temporary.replace(path)
        return read_frame(path, "L")

    def precompute(self, records: Sequence[ImageRecord], size: Sequence[int]) -> None:
        """Fills the cache for the records' images, resized to `size`."""
        for record in tqdm(records, "Disparities", delay=5, disable=None):
            self(resize_image(record.read_frame(0), size))

    @cached_property
    def _predict(self) -> Callable[[np.ndarray], Array]:
        """The compiled network. It takes device memory only once an image is missing from the cache."""
        return partial(jax.jit(partial(_predict_disparity, self._model)), jax.device_put(self._variables))


def _predict_disparity(model: ModelSettings, variables: Variables, image: Array) -> Array:
    """Returns the disparity (H, W) in [0, 1] of a uint8 image (H, W, 3)."""
    outputs, _ = run_inference(model, variables, image[None] / 255)
    return normalise_disparity(outputs.finest_disparity())[0]


def _depth_network_config(config: ConfigDict, weights: Weights) -> ConfigDict:
    """Returns the config with the architecture that the weights were saved with, less what only training needs."""
    known_keys = flatten(config)
    architecture = {
        key: value
        for key, value in weights.settings().items()
        if key.startswith(_ARCHITECTURE_KEYS) and key in known_keys
    }
    network_config = with_overrides(config, architecture | {"loss.weights.mono": 0.0, "loss.weights.feature": 0.0})
    if not (architecture and network_config.model.depth):
        raise UsageError(f"disparity.weights={weights.path} is not a segdepth run or export with a depth decoder.")
    return network_config


def _network_digest(config: ConfigDict, variables: Variables) -> str:
    """Returns a hash of the weights, and of the settings that change their output without changing their shapes."""
    # Runs store this digest and compare it on resume. It must stay the hash of the ConfigDict's text: that of
    # `DecoderSettings` is different.
    digest = hashlib.sha256(str(config.model.dilated).encode() + str(config.model.decoder).encode())
    for array in named_leaves(variables).values():
        digest.update(array)
    return digest.hexdigest()[:16]
