"""A depth network's disparities, kept on disk under digests of its weights and of each image."""

import hashlib
import os
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from jaxtrain.config.loading import flatten, with_overrides
from jaxtrain.data.images import read_frame
from jaxtrain.errors import COMMAND, UsageError, require_writable
from jaxtrain.paths import as_path
from jaxtrain.recipes.segdepth.mixing import stretched
from jaxtrain.recipes.segdepth.model import infer, random_variables
from jaxtrain.trees import named_leaves
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import from_torch

_OF_THE_NETWORK = ("model.", "data.classes")


class StoredDisparity:
    def __init__(self, config: ConfigDict):
        if not config.disparity.weights:
            raise UsageError(
                "This method needs a depth network's disparities, and disparity.weights is empty. First run\n"
                f"    {COMMAND} --config=segdepth:SIZE,depth1 --config.data.root=VIDEO --workdir=runs/depth\n"
                "and then add --config.disparity.weights=runs/depth to this command."
            )
        weights = Weights(as_path(config.disparity.weights))
        own = {
            key: x
            for key, x in weights.settings().items()
            if key.startswith(_OF_THE_NETWORK) and key in flatten(config)
        }
        self._config = with_overrides(config, own | {"loss.weights.mono": 0.0, "loss.weights.feature": 0.0})
        if not (own and self._config.model.depth):
            raise UsageError(f"disparity.weights={weights.path} is not a segdepth run or export with a depth decoder.")
        shapes = jax.eval_shape(lambda: random_variables(self._config, jax.random.key(0)))
        self._variables = from_torch(shapes, *weights.read())
        digest = hashlib.sha256(str(self._config.model.dilated).encode() + str(self._config.model.decoder).encode())
        for leaf in named_leaves(self._variables).values():
            digest.update(leaf)
        self.digest, cache = digest.hexdigest()[:16], Path(config.disparity.cache).expanduser()
        if config.disparity.digest not in ("", self.digest):
            raise UsageError(f"disparity.weights={weights.path} no longer holds the weights that this run began with.")
        require_writable("disparity.cache", cache)
        self._folder = cache / self.digest

    @cached_property
    def _compute(self) -> Any:
        variables = jax.device_put(self._variables)
        run = jax.jit(lambda own, x: stretched(infer(self._config, own, x[None] / 255)[0].disparities[0][..., 0])[0])
        return lambda image: np.asarray(255 * run(variables, image) + 0.5, np.uint8)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """RGB uint8 (H, W, 3) -> uint8 (H, W), from 0 for the farthest point to 255 for the nearest."""
        path = (
            self._folder
            / f"{image.shape[1]}x{image.shape[0]}"
            / f"{hashlib.sha256(image.tobytes()).hexdigest()[:32]}.png"
        )
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")  # Another may write it too.
            Image.fromarray(self._compute(image)).save(draft, "PNG")
            draft.replace(path)
        return read_frame(path, "L")
