"""Scores generated images by their Fréchet distance to real ones."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.gan import metrics
from jaxtrain.recipes.gan.data import SquareImages, list_image_files
from jaxtrain.recipes.gan.model import Sampler
from jaxtrain.recipes.gan.pictures import image_grid
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)


class Evaluator:
    """The evaluator, which compares both sets as 8-bit images. Its baseline always generates the mean real image."""

    def __init__(self, config: ConfigDict):
        self._config = config
        self._sampler = Sampler(config)
        self._real_images = SquareImages.for_evaluation(config.data, config.test.images)
        _require_two_images(self._real_images)
        self._extractor = metrics.extractor_factory(config.test)()

    def __call__(self, variables: Variables) -> Evaluation:
        test = self._config.test
        evaluation = self._score(self._sampler.sample(variables, test.images))
        evaluation.pictures["samples"] = image_grid(self._sampler.sample(variables, test.grid**2))
        return evaluation

    def score_folder(self, folder: Path) -> Evaluation:
        images = SquareImages(self._config.data, list_image_files(folder))
        _require_two_images(images)
        return self._score(_read_images(images))

    def _score(self, images: Iterable[np.ndarray]) -> Evaluation:
        real_features = self._real_features
        baseline = self._baseline
        features = self._extract_features(images)
        scores = {metrics.metric_name(self._config.test): metrics.frechet_distance(features, real_features)}
        details = {"real_images": len(real_features), "generated_images": len(features)}
        return Evaluation(
            scores,
            baseline,
            baseline_method="always generating the mean image",
            on_training_data=_splits_overlap(self._config.data),
            details=details,
        )

    @cached_property
    def _real_features(self) -> np.ndarray:
        return self._extract_features(_read_images(self._real_images))

    @cached_property
    def _baseline(self) -> float:
        count = len(self._real_features)
        mean_image = np.round(sum(image / count for image in _read_images(self._real_images))).astype(np.uint8)
        return metrics.frechet_distance(self._extract_features([mean_image, mean_image]), self._real_features)

    def _extract_features(self, images: Iterable[np.ndarray]) -> np.ndarray:
        return metrics.extract_features(self._extractor, images, self._config.test.batch_size)


def _splits_overlap(data: ConfigDict) -> bool:
    """Returns whether one of the evaluated and the training folder contains the other."""
    if not data.root:
        return False
    evaluated = PurePath(data.split)
    trained = PurePath(data.train_split)
    return evaluated.is_relative_to(trained) or trained.is_relative_to(evaluated)


def _require_two_images(images: SquareImages) -> None:
    if len(images) < 2:
        raise NothingToScore(f"A Fréchet distance needs two images or more, and there is only {images.name(0)}.")


def _read_images(images: SquareImages) -> Iterator[np.ndarray]:
    """Yields each uint8 image (S, S, C). One that cannot be read is skipped with a warning, as long as two remain."""
    unreadable_count = 0
    for entry in range(len(images)):
        try:
            yield images.example(entry, np.random.default_rng(entry))["image"]
        except UsageError as error:
            unreadable_count += 1
            if len(images) - unreadable_count < 2:
                raise UsageError(f"A Fréchet distance needs two readable images. {error}") from error
            log.warning("%s It is left out of the score.", error)
