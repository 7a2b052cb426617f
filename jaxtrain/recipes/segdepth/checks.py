"""Settings that are refused at start."""

from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten
from jaxtrain.config.validation import refuse_together, require_bounds, require_ranges, require_size_setting
from jaxtrain.data.masks import VOID
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.segdepth.data import STREAMS
from jaxtrain.recipes.segdepth.mixing import MASKS
from jaxtrain.recipes.segdepth.model import ENCODERS

_BOUNDS = {
    **{f"model.{key}": (1, inf) for key in ("width", "pose.width", "head.width", "head.stride")},
    **{f"model.decoder.{key}": (1, inf) for key in ("widths", "rates")},
    **{f"data.{key}": (1, inf) for key in ("gap", "generated.train", "generated.test")},
    **dict.fromkeys(("data.labelled", "data.cached_gb", "loss.mono.smoothness", "test.pictures"), (0, inf)),
    **dict.fromkeys(("data.flip", "data.jitter", "loss.confidence", "loss.berhu.rows", "mix.margin"), (0, 1)),
    **dict.fromkeys(("data.val_share", "model.decoder.dropout"), (0, 0.99)),
    **dict.fromkeys(("data.size", "data.crop", "data.max_side"), (32, 4096)),
    "loss.consistency_from": (0, 1),
    "model.head.stages": (0, 4),
    "loss.mono.scales": (1, 4),
    "data.focal": (0.01, 100),
}
_CHOICES = {
    "model.name": ENCODERS,
    "model.pose.name": ENCODERS,
    "model.pose.frames": ("pairs", "all"),
    "model.segmentation": ("plain", "pad", "none"),
    "mix.stream": STREAMS,
    "mix.mask": MASKS,
}


def check(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS | dict.fromkeys(flatten(config.loss.weights, "loss.weights."), (0, inf)))
    require_ranges(config, {"mix.foreground": (0, 1), "loss.mono.depths": (1e-6, inf)})
    for key in ("data.size", "data.crop"):
        require_size_setting(config, key)
    for key, valid in _CHOICES.items():
        require_choice(key, config[key], valid)
    if len(config.model.decoder.widths) != 5:
        raise UsageError(f"model.decoder.widths must be five numbers, not {config.model.decoder.widths}.")
    if len(config.data.classes) >= VOID:
        raise UsageError(f"There are {len(config.data.classes)} classes, and the limit is {VOID - 1}.")
    if not any(config.loss.weights.values()):
        raise UsageError("All of loss.weights are 0, so there is nothing to learn.")
    for clash, first, second, advice in _conflicts(config):
        if clash:
            refuse_together(config, first, second, advice)


def _conflicts(config: ConfigDict) -> list[tuple[object, str, str, str]]:
    model, weights, mix, data = config.model, config.loss.weights, config.mix, config.data
    mono, labels, teacher = "loss.weights.mono", "loss.weights.segmentation", "loss.weights.consistency"
    lone_row = config.batch_size < 2 * config.accumulate
    return [
        (any(a > b for a, b in zip(data.crop, data.size, strict=True)), "data.crop", "data.size", "Crop less."),
        (lone_row, "batch_size", "accumulate", "The pooled BatchNorm and mixing need two images in a micro-batch."),
        (weights.mono and not model.depth, mono, "model.depth", "Switch it on."),
        (weights.pseudo_depth and not model.depth, "loss.weights.pseudo_depth", "model.depth", "Switch it on."),
        (model.segmentation == "pad" and not model.depth, "model.segmentation", "model.depth", "Switch it on."),
        (
            bool(weights.segmentation) == (model.segmentation == "none"),
            labels,
            "model.segmentation",
            "Set both or neither.",
        ),
        (weights.feature and not weights.mono, "loss.weights.feature", mono, "It is a part of depth training."),
        (weights.feature and not model.pretrained, "loss.weights.feature", "model.pretrained", "It keeps near them."),
        (weights.consistency and not weights.segmentation, teacher, labels, "The teacher learns from labels."),
        (
            weights.consistency and not (config.ema.decay or config.ema.ratio),
            teacher,
            "ema.decay",
            "It is the teacher.",
        ),
        (mix.mask != "none" and not weights.consistency, "mix.mask", teacher, "Only the teacher's stream is mixed."),
        (mix.true_labels and mix.stream in ("unlabelled", "video"), "mix.true_labels", "mix.stream", "It has none."),
        (mix.online_depth and not weights.mono, "mix.online_depth", mono, "Without it, use stored disparity."),
        (mix.online_depth and not weights.consistency, "mix.online_depth", teacher, "There is no second stream."),
        (mix.unmixed_too and not mix.online_depth, "mix.unmixed_too", "mix.online_depth", "There is no unmixed pass."),
    ]
