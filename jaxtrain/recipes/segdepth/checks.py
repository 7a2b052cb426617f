"""Refuses invalid and contradictory settings before a run starts."""

from functools import partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together, require_bounds, require_ranges, require_size_setting
from jaxtrain.data.masks import VOID
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.recipes.segdepth.data import STREAMS
from jaxtrain.recipes.segdepth.mixing import MASKS
from jaxtrain.recipes.segdepth.model import RESNETS

_BOUNDS = {
    "model.width": (1, inf),
    "model.pose.width": (1, inf),
    "model.head.width": (1, inf),
    "model.head.stride": (1, inf),
    "model.head.stages": (0, 4),
    "model.decoder.widths": (1, inf),
    "model.decoder.rates": (1, inf),
    "model.decoder.dropout": (0, 0.99),
    "loss.mono.smoothness": (0, inf),
    "loss.mono.scales": (1, 4),
    "loss.berhu.rows": (0, 1),
    "loss.confidence": (0, 1),
    "loss.consistency_from": (0, 1),
    "mix.margin": (0, 1),
    "data.size": (32, 4096),
    "data.crop": (32, 4096),
    "data.max_side": (32, 4096),
    "data.flip": (0, 1),
    "data.jitter": (0, 1),
    "data.labelled": (0, inf),
    "data.focal": (0.01, 100),
    "data.gap": (1, inf),
    "data.val_share": (0, 0.99),
    "data.cached_gb": (0, inf),
    "data.generated.train": (1, inf),
    "data.generated.test": (1, inf),
    "test.pictures": (0, inf),
}
_CHOICES = {
    "model.pose.name": RESNETS,
    "model.pose.frames": ("pairs", "all"),
    "model.segmentation": ("plain", "pad", "none"),
    "mix.stream": STREAMS,
    "mix.mask": MASKS,
}


def check_config(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    require_bounds(config, {f"loss.weights.{name}": (0, inf) for name in config.loss.weights})
    require_ranges(config, {"mix.foreground": (0, 1), "loss.mono.depths": (1e-6, inf)})
    for key in ("data.size", "data.crop"):
        require_size_setting(config, key)
    find_backbone("model.name", config.model.name)
    for key, choices in _CHOICES.items():
        require_choice(key, config[key], choices)
    if len(config.model.decoder.widths) != 5:
        raise UsageError(f"model.decoder.widths must be five numbers, not {config.model.decoder.widths}.")
    if len(config.data.classes) >= VOID:
        raise UsageError(f"There are {len(config.data.classes)} classes, and the limit is {VOID - 1}.")
    if not any(config.loss.weights.values()):
        raise UsageError("All of loss.weights are 0, so there is nothing to learn.")
    _check_batch(config)
    _check_loss_terms(config)
    _check_mixing(config)


def _check_batch(config: ConfigDict) -> None:
    refuse = partial(refuse_together, config)
    if any(crop > size for crop, size in zip(config.data.crop, config.data.size, strict=True)):
        refuse("data.crop", "data.size", "The crop must fit inside the resized image.")
    if config.batch_size < 2 * config.accumulate:
        refuse("batch_size", "accumulate", "The pooled BatchNorm and mixing need two images in a micro-batch.")


def _check_loss_terms(config: ConfigDict) -> None:
    """Checks that the model has the parts that the enabled terms need."""
    refuse = partial(refuse_together, config)
    model = config.model
    weights = config.loss.weights
    if not model.depth:
        advice = "Switch the depth decoder on."
        if weights.mono:
            refuse("loss.weights.mono", "model.depth", advice)
        if weights.pseudo_depth:
            refuse("loss.weights.pseudo_depth", "model.depth", advice)
        if model.segmentation == "pad":
            refuse("model.segmentation", "model.depth", advice)
    if bool(weights.segmentation) != (model.segmentation != "none"):
        refuse("loss.weights.segmentation", "model.segmentation", "Set both or neither.")
    if weights.feature and not weights.mono:
        refuse("loss.weights.feature", "loss.weights.mono", "The feature distance is a part of depth training.")
    if weights.feature and not model.pretrained:
        refuse("loss.weights.feature", "model.pretrained", "The distance is measured to the pretrained encoder.")
    if weights.consistency and not weights.segmentation:
        refuse("loss.weights.consistency", "loss.weights.segmentation", "The teacher learns from labels.")
    if weights.consistency and not (config.ema.decay or config.ema.ratio):
        refuse("loss.weights.consistency", "ema.decay", "The EMA of the weights is the teacher.")


def _check_mixing(config: ConfigDict) -> None:
    refuse = partial(refuse_together, config)
    mix = config.mix
    weights = config.loss.weights
    if mix.mask != "none" and not weights.consistency:
        refuse("mix.mask", "loss.weights.consistency", "Only the teacher's stream is mixed.")
    if mix.true_labels and mix.stream in ("unlabelled", "video"):
        refuse("mix.true_labels", "mix.stream", "That stream has no labels.")
    if mix.online_depth and not weights.mono:
        refuse("mix.online_depth", "loss.weights.mono", "Without the depth loss, use stored disparity.")
    if mix.online_depth and not weights.consistency:
        refuse("mix.online_depth", "loss.weights.consistency", "There is no second stream.")
    if mix.unmixed_too and not mix.online_depth:
        refuse("mix.unmixed_too", "mix.online_depth", "There is no unmixed pass.")
