"""How far generated images are from real ones."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.gan import metrics
from jaxtrain.recipes.gan.data import Images, image_files
from jaxtrain.recipes.gan.model import Sampler
from jaxtrain.recipes.gan.pictures import tiled
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)


class Evaluator:
    """Both sides are compared as 8-bit pixels. The baseline always gives the mean of the real images."""

    def __init__(self, config: ConfigDict):
        self._config, self._sampler = config, Sampler(config)
        self._real = _at_least_two(Images.for_comparison(config.data, config.test.images))
        self._extractor = metrics.extractor_builder(config.test)()

    def __call__(self, variables: Variables) -> Evaluation:
        test = self._config.test
        result = self._rated(self._sampler(variables, self._sampler.latents(test.images)))
        result.pictures["samples"] = tiled(list(self._sampler(variables, self._sampler.latents(test.grid**2))))
        return result

    def score_folder(self, folder: Path) -> Evaluation:
        return self._rated(_readable(_at_least_two(Images(self._config.data, image_files(folder)))))

    def _rated(self, images: Iterable[np.ndarray]) -> Evaluation:
        (real, baseline), features = self._reference, self._features(images)
        distance = metrics.frechet_distance(features, real)
        counts = {"real_images": len(real), "generated_images": len(features)}
        data, scores = self._config.data, {metrics.metric_name(self._config.test): distance}
        compared, trained = PurePath(data.split), PurePath(data.train_split)
        overlaps = bool(data.root) and (compared.is_relative_to(trained) or trained.is_relative_to(compared))
        return Evaluation(scores, baseline, on_training_data=overlaps, details=counts)

    @cached_property
    def _reference(self) -> tuple[np.ndarray, float]:
        real = self._features(_readable(self._real))
        mean = np.round(sum(image / len(real) for image in _readable(self._real))).astype(np.uint8)
        return real, metrics.frechet_distance(self._features([mean, mean]), real)

    def _features(self, images: Iterable[np.ndarray]) -> np.ndarray:
        return metrics.features_of(self._extractor, images, self._config.test.batch_size)


def _at_least_two(images: Images) -> Images:
    if len(images) < 2:
        raise NothingToScore(f"A Fréchet distance needs two images or more, and there is only {images.name(0)}.")
    return images


def _readable(images: Images) -> Iterator[np.ndarray]:
    left = len(images)
    for entry in range(len(images)):
        try:
            yield images.example(entry, np.random.default_rng(entry))["image"]
        except UsageError as error:
            if (left := left - 1) < 2:
                raise UsageError(f"A Fréchet distance needs two readable images. {error}") from error
            log.warning("%s It is left out of the score.", error)
