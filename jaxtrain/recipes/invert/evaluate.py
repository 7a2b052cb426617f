"""Scoring the images under the classifier that shaped them, and under a judge that had no part in it."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.engine.task import Evaluation
from jaxtrain.nn.image_quality import psnr, ssim
from jaxtrain.nn.imagenet import as_pixels
from jaxtrain.recipes.invert import model
from jaxtrain.recipes.invert.features import network
from jaxtrain.recipes.invert.pictures import judged
from jaxtrain.reports.drawing import captioned, grid
from jaxtrain.trees import Variables

_COLUMNS, _MOST_SHOWN = 10, 100


def _verdicts(config: ConfigDict, variables: Variables, images: Array) -> dict[str, Array]:
    """Each network's class (B,) for normalised images, under the name of its score."""
    return {
        score: network(config, name).apply(variables["frozen"][name], images)[0].argmax(-1)
        for name, score in (("judge", "judge_accuracy"), ("classifier", "accuracy"))
    }


def inversion_evaluator(config: ConfigDict) -> Callable[[Variables], Evaluation]:
    """The baseline is chance."""
    verdicts, labels = jax.jit(partial(_verdicts, config)), model.intended_classes(config)

    def evaluate(variables: Variables) -> Evaluation:
        images, size = np.asarray(variables["params"]["images"]), config.test.batch_size
        parts = [verdicts(variables, images[first : first + size]) for first in range(0, len(images), size)]
        said = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        shown = zip(as_pixels(images[:_MOST_SHOWN]), labels, said["judge_accuracy"], strict=False)
        return Evaluation(
            {score: float(np.mean(said[score] == labels)) for score in ("judge_accuracy", "accuracy")},
            baseline=1 / len(config.data.classes),
            pictures={"images": grid([judged(config, *x) for x in shown], _COLUMNS)},
        )

    return evaluate


def reconstruction_evaluator(config: ConfigDict) -> Callable[[Variables], Evaluation]:
    """On the held-out split. The baseline, and the scores named `input_*`, are those without the correction."""
    held_out = LabelledImages.of_split(config.data, config.data.split)

    @jax.jit
    def versions(variables: Variables, images: Array) -> dict[str, tuple[Array, dict[str, Array]]]:
        distorted = model.distorted(variables, images)
        both = {"": model.corrected(config, variables, distorted), "input_": distorted}
        return {prefix: (x, _verdicts(config, variables, x)) for prefix, x in both.items()}

    def evaluate(variables: Variables) -> Evaluation:
        values: dict[str, list] = defaultdict(list)
        rows: dict[str, list] = {}
        for batch in held_out.batches(
            config.test.batch_size, np.random.default_rng(0).permutation(len(held_out)).tolist()
        ):
            truth, labels = batch["image"], batch["target"]
            rows.setdefault("true", [captioned(image, "") for image in truth[:_COLUMNS]])
            for prefix, (images, said) in jax.device_get(versions(variables, truth)).items():
                for score, classes in said.items():
                    values[prefix + score] += list(classes == labels)
                ours, true = as_pixels(images) / 255, truth / 255
                values[prefix + "psnr"] += list(psnr(np.square(ours - true).mean((1, 2, 3))))
                values[prefix + "ssim"] += list(ssim(ours, true))
                shown = zip(as_pixels(images[:_COLUMNS]), labels, said["judge_accuracy"], strict=False)
                rows.setdefault(prefix, [judged(config, *x) for x in shown])
        scores = {name: float(np.mean(x)) for name, x in values.items()}
        picture = grid([*rows["true"], *rows["input_"], *rows[""]], len(rows[""]))
        return Evaluation(scores, scores["input_judge_accuracy"], pictures={"true_distorted_corrected": picture})

    return evaluate
