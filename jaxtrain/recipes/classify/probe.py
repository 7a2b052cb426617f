"""The first weights of a linear probe: a ridge regression on the frozen backbone's features.

That takes one pass over the images, where gradient descent would take several, and the backbone is all of the cost.
"""

import logging
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.labelled.listing import list_split
from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.data.ragged import pad_batch
from jaxtrain.nn.classifier import HEAD
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.recipes.classify.losses import LossSettings, evaluation_losses, soft_targets
from jaxtrain.recipes.classify.metrics import accuracy, to_predictions
from jaxtrain.recipes.classify.model import make_model
from jaxtrain.trees import Variables, with_leaves

log = logging.getLogger(__name__)
_MAX_IMAGES = 10_000
_PENALTIES = 2.0 ** np.arange(-10, 6)  # As multiples of the mean squared length of a feature vector.
_LOGIT_SCALES = 2.0 ** np.arange(1, 6, 0.5)  # The regression gives values near 0 and 1, which are too flat as logits.


def fit_last_layer(config: ConfigDict, variables: Variables) -> Variables:
    settings = LossSettings.from_config(config)
    features, targets = _training_features(config, settings, variables)
    kernel, bias = ridge_regression(settings, features, targets)
    return with_leaves(variables, {f"params.{HEAD}.kernel": kernel, f"params.{HEAD}.bias": bias})


def _training_features(
    config: ConfigDict, settings: LossSettings, variables: Variables
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the features (N, C) and the targets of training images without augmentation."""
    images = LabelledImages(config.data, list_split(config.data, config.data.train_split))
    entries = np.random.default_rng(config.seed).permutation(len(images))[:_MAX_IMAGES].tolist()
    size = config.test.batch_size
    forward: Any = jax.jit(lambda variables, x: make_model(settings.model).apply(variables, imagenet_normalise(x))[1])
    features, targets = [], []
    for batch in tqdm(images.batches(size, entries), "Features", -(-len(entries) // size), leave=False, disable=None):
        features.append(np.asarray(forward(variables, pad_batch(batch["image"], size)))[: len(batch["image"])])
        targets.append(batch["target"])
    return np.concatenate(features).astype(float), np.concatenate(targets)


def ridge_regression(settings: LossSettings, features: np.ndarray, targets: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel (C, K) and a bias (K,). The penalty and the logits' scale minimise the leave-one-out loss."""
    is_regression = settings.target_kind == "regression"
    values = np.asarray(soft_targets(settings, targets), float) - (0 if is_regression else 0.5)
    feature_mean, value_mean = features.mean(0), values.mean(0)
    left, singular, right = np.linalg.svd(features - feature_mean, full_matrices=False)
    projected = left.T @ (values - value_mean)
    penalties = _PENALTIES * max((singular**2).sum() / len(features), 1e-12)

    def left_out(penalty: float) -> np.ndarray:
        """Returns what each example would be predicted as, had it not been fitted."""
        kept = singular**2 / (singular**2 + penalty)
        leverage = left**2 @ kept + 1 / len(features)
        residuals = values - value_mean - left @ (kept[:, None] * projected)
        return values - residuals / np.maximum(1 - leverage, 1e-9)[:, None]

    mean_loss = jax.jit(lambda outputs: evaluation_losses(settings, outputs, targets).mean())
    losses: dict[tuple[float, float], float] = {}
    for penalty in penalties:
        outputs = left_out(penalty)
        losses |= {
            (penalty, scale): float(mean_loss(scale * outputs)) for scale in ([1] if is_regression else _LOGIT_SCALES)
        }
    penalty, scale = min(losses, key=losses.__getitem__)
    if not is_regression:
        share = accuracy(to_predictions(settings.target_kind, left_out(penalty)), targets)
        log.info("The probe's leave-one-out accuracy on %d training images is %.3f.", len(features), share)
    kernel = right.T @ ((singular / (singular**2 + penalty))[:, None] * projected)
    return (scale * kernel).astype(np.float32), (scale * (value_mean - feature_mean @ kernel)).astype(np.float32)
