"""Scores the images with the classifier that they were optimised against, and with an independent judge."""

from collections import defaultdict
from functools import partial

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.engine.task import Evaluation
from jaxtrain.nn.image_quality import psnr, ssim
from jaxtrain.nn.imagenet import imagenet_denormalise
from jaxtrain.recipes.invert import model
from jaxtrain.recipes.invert.features import make_classifier, make_judge
from jaxtrain.recipes.invert.pictures import caption_with_classes
from jaxtrain.recipes.invert.settings import InversionSettings
from jaxtrain.reports.drawing import add_caption, tile_grid
from jaxtrain.trees import Variables

_COLUMNS = 10
_MAX_DRAWN_IMAGES = 100
Predictions = dict[str, Array]  # The classes (B,) that the `judge` and the `classifier` predict.


def _classify(settings: InversionSettings, variables: Variables, images: Array) -> Predictions:
    """Classifies normalised images (B, H, W, 3) with both frozen networks."""
    networks = {"judge": make_judge(settings), "classifier": make_classifier(settings)}
    return {name: network.apply(variables["frozen"][name], images)[0].argmax(-1) for name, network in networks.items()}


class InversionEvaluator:
    """The evaluator of the optimised images. Its baseline is chance."""

    def __init__(self, config: ConfigDict):
        settings = InversionSettings.from_config(config)
        self._classes = config.data.classes
        self._batch_size = config.test.batch_size
        self._classify = jax.jit(partial(_classify, settings))
        self._labels = model.target_labels(settings)

    def __call__(self, variables: Variables) -> Evaluation:
        images = np.asarray(variables["params"]["images"])
        starts = range(0, len(images), self._batch_size)
        batches = [self._classify(variables, images[start : start + self._batch_size]) for start in starts]
        predicted = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        scores = {
            "judge_accuracy": float(np.mean(predicted["judge"] == self._labels)),
            "accuracy": float(np.mean(predicted["classifier"] == self._labels)),
        }
        drawn = imagenet_denormalise(images[:_MAX_DRAWN_IMAGES])
        tiles = caption_with_classes(drawn, self._labels, predicted["judge"], self._classes)
        return Evaluation(
            scores,
            baseline=1 / len(self._classes),
            baseline_method="chance",
            pictures={"images": tile_grid(tiles, _COLUMNS)},
        )


def _reconstruct_and_classify(
    settings: InversionSettings, variables: Variables, images: Array
) -> dict[str, tuple[Array, Predictions]]:
    """Returns the `distorted` and the `corrected` version of RGB uint8 images, normalised, each with its classes."""
    distorted = model.distort(variables, images)
    versions = {"corrected": model.correct(settings, variables, distorted), "distorted": distorted}
    return {name: (version, _classify(settings, variables, version)) for name, version in versions.items()}


class ReconstructionEvaluator:
    """The evaluator of the corrector on the held-out split. The baseline and `input_*` score the distorted images."""

    def __init__(self, config: ConfigDict):
        self._classes = config.data.classes
        self._batch_size = config.test.batch_size
        self._images = LabelledImages.of_split(config.data, config.data.split)
        self._reconstruct = jax.jit(partial(_reconstruct_and_classify, InversionSettings.from_config(config)))

    def __call__(self, variables: Variables) -> Evaluation:
        per_image: dict[str, list] = defaultdict(list)
        tiles: list[np.ndarray] = []
        # The picture shows the first batch, which shuffling fills with several classes.
        entries = np.random.default_rng(0).permutation(len(self._images)).tolist()
        for batch in self._images.batches(self._batch_size, entries):
            versions = jax.device_get(self._reconstruct(variables, batch["image"]))
            for version, prefix in (("corrected", ""), ("distorted", "input_")):
                images, predicted = versions[version]
                for name, values in _score_images(images, predicted, batch).items():
                    per_image[prefix + name].extend(values)
            if not tiles:
                tiles = self._draw_rows(batch, versions)
        scores = {name: float(np.mean(values)) for name, values in per_image.items()}
        picture = tile_grid(tiles, columns=len(tiles) // 3)
        return Evaluation(
            scores,
            scores["input_judge_accuracy"],
            baseline_method="returning the distorted input",
            pictures={"true_distorted_corrected": picture},
        )

    def _draw_rows(self, batch: dict[str, np.ndarray], versions: dict[str, tuple]) -> list[np.ndarray]:
        """Returns the tiles of three equally long rows: the true, the distorted and the corrected images."""
        tiles = [add_caption(image, "") for image in batch["image"][:_COLUMNS]]
        for version in ("distorted", "corrected"):
            images, predicted = versions[version]
            drawn = imagenet_denormalise(images[:_COLUMNS])
            tiles += caption_with_classes(drawn, batch["target"], predicted["judge"], self._classes)
        return tiles


def _score_images(images: np.ndarray, predicted: Predictions, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the scores (B,) of normalised images. They are rounded to 8 bits and compared with the batch's."""
    restored = imagenet_denormalise(images) / 255
    truth = batch["image"] / 255
    return {
        "accuracy": batch["target"] == predicted["classifier"],
        "judge_accuracy": batch["target"] == predicted["judge"],
        "psnr": psnr(np.square(restored - truth).mean((1, 2, 3))),
        "ssim": ssim(restored, truth),
    }
