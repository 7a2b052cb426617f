"""SAM 2.1 as a model family."""

from dataclasses import replace
from functools import partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.config.validation import require_bounds, require_ranges
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.step.precision import check_fused_attention, compute_dtype
from jaxtrain.engine.task import FirstWeightsKey, PublishedWeights
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.vos.family import Family
from jaxtrain.recipes.vos.sam2.clips import ClipSettings, ClipSource
from jaxtrain.recipes.vos.sam2.model import ARCHITECTURES, Sam2
from jaxtrain.recipes.vos.sam2.objective import TrainingSettings, clip_loss
from jaxtrain.recipes.vos.sam2.proposals import propose_objects
from jaxtrain.recipes.vos.sam2.published import published_variables, with_hub_names
from jaxtrain.recipes.vos.sam2.tracking import Sam2Tracker, TrackingSettings

_CHANCES = ("second_start", "mask", "box", "later_correction", "truth_click")
_BOUNDS = {
    "model.image_size": (32, 4096),
    "model.dropout": (0, 0.99),
    "model.drop_path": (0, 0.99),
    **{f"train.{name}_chance": (0, 1) for name in _CHANCES},
    "train.corrections": (0, 100),
    **{f"loss.weights.{name}": (0, inf) for name in ("focal", "dice", "iou", "presence")},
    "data.clip_length": (2, inf),
    "data.max_gap": (1, inf),
    "data.max_objects": (1, 100),
    "data.repeats": (1, inf),
    **{f"augment.{name}": (0, 1) for name in ("reverse", "flip", "greyscale", "merge", "clip_jitter", "frame_jitter")},
    "augment.rotation": (0, 180),
    "augment.shear": (0, 60),
    "test.max_prompted_frames": (1, 100),
    "test.object_batch": (0, 100),
}


def make_family(config: ConfigDict) -> Family:
    _check(config)
    settings = config.model
    model = Sam2(
        ARCHITECTURES[settings.size],
        compute_dtype(config.precision),
        settings.dropout,
        settings.drop_path,
        settings.fused_attention,
    )
    tracking = settings_from(TrackingSettings, config.test, image_size=settings.image_size)
    family = Family(
        init=model.random_variables,
        objectives={"segment": make_objective(config, partial(clip_loss, model, TrainingSettings.from_config(config)))},
        clips=partial(ClipSource, settings=ClipSettings.from_config(config)),
        start_video=partial(Sam2Tracker, model, tracking),
        takes_points=True,
        propose_objects=partial(propose_objects, model, settings.image_size),
        adapt_tensors=with_hub_names,
        may_change_on_resume=(
            FirstWeightsKey("model.pretrained"),
            "model.rematerialise",
            "model.fused_attention",
            "test.object_batch",
        ),
        memory_settings=("model.rematerialise", "model.image_size", "data.clip_length", "data.max_objects"),
    )
    published = PublishedWeights(settings.pretrained, partial(published_variables, settings.pretrained))
    return replace(family, pretrained=published) if settings.pretrained else family


def _check(config: ConfigDict) -> None:
    require_choice("model.size", config.model.size, ARCHITECTURES)
    require_bounds(config, _BOUNDS)
    check_fused_attention(config)
    require_ranges(config, {"augment.zoom": (0.1, 10)})
    if (side := config.model.image_size) % 32:
        lower = side // 32 * 32
        raise UsageError(f"model.image_size={side} must be a multiple of 32. Use {lower} or {lower + 32}.")
    for key in ("augment.clip_jitter", "augment.frame_jitter"):
        if len(config[key]) != 3:
            raise UsageError(
                f"{key} must be three numbers, for brightness, contrast and saturation, not {config[key]}."
            )
