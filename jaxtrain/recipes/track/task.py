"""The recipe as the engine sees it."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import with_whole_numbers
from jaxtrain.config.validation import refuse_together, require_bounds
from jaxtrain.data.boxes.classes import ids_of, require_as_many_ids
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import FirstWeightsKey, Task
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.track import heads, losses, model, pictures
from jaxtrain.recipes.track.data import Examples
from jaxtrain.recipes.track.evaluate import METRICS, Evaluator, is_tracking
from jaxtrain.recipes.track.inference import Follower
from jaxtrain.recipes.track.layouts.listing import list_split, with_classes
from jaxtrain.recipes.track.neck import NODES
from jaxtrain.recipes.track.predict import predict
from jaxtrain.recipes.track.tracker import MATCHINGS

_SHARES = ("threshold", "new_threshold", "prior_threshold", "detection_threshold", "shown_from", "blend")
_BOUNDS = {
    **{f"test.{key}": (0, 1) for key in _SHARES},
    **{f"augment.{key}": (0, 1) for key in ("shift", "flip", "colour", "prior.jitter", "prior.lost", "prior.false")},
    **{f"data.generated.{key}": (1, inf) for key in ("train", "test", "frames")},
    **dict.fromkeys(("model.widths", "model.head_width", "model.history.slots", "test.top_k"), (1, 4096)),
    **dict.fromkeys(("data.limit", "data.focal_length", "test.max_age", "test.nms_distance"), (0, inf)),
    **dict.fromkeys(("augment.frame_gap", "model.history.frames", "model.padnet.first_stage_weight"), (0, inf)),
    **dict.fromkeys(
        ("model.radar.max_distance", "model.radar.depth_unit", "model.radar.pillar", "loss.weights.hm"), (1e-6, inf)
    ),
    **dict.fromkeys(("data.size", "data.generated.size"), (32, 4096)),
    "model.depths": (1, 4),
    "data.max_objects": (1, 10_000),
    "data.val_share": (0, 0.99),
    "data.min_visibility": (0, 1),
    "data.share": (1e-9, 1),
    "model.history.forget": (0, 1),
    "augment.scale": (0, 0.9),
    "augment.rotation_std": (0, 90),
}


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    config = with_whole_numbers(config, "data.class_ids")
    _check(config)
    training, follower = cache(partial(list_split, config, training=True)), Follower(config)
    return Task(
        from_data={
            "data.classes": lambda: list(training().categories.values()),
            "data.class_ids": lambda: ids_of(config.data.classes, training().categories),
            "test.metric": lambda: "MOTA" if is_tracking(config, training()) else "AP",
        },
        init=partial(model.random_variables, config),
        pretrained=partial(model.pretrained_backbone, config.model.pretrained),
        replaceable_tensors=model.REPLACEABLE,
        adapt_tensors=partial(model.adapted, config),
        objectives={
            "track": make_objective(config, partial(losses.tracking_loss, config), terms=losses.terms_of(config))
        },
        source=partial(_examples, config),
        evaluator=partial(Evaluator, config, follower),
        metric=config.test.metric,
        higher_is_better=config.test.metric not in ("depth_error", "loss"),
        pictures=lambda variables, batch: pictures.of_example(config, batch, follower, variables),
        preview=partial(pictures.of_example, config),
        predict=partial(predict, config, follower),
        score=lambda path: Evaluator(config, follower).score_files(path),
        may_change_on_resume=(FirstWeightsKey("model.pretrained"),),
        memory_settings=("data.size", "model.history.frames"),
    )


def _examples(config: ConfigDict) -> Examples:
    return Examples(config, with_classes(list_split(config, training=True), config.data.classes))


def _check(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS | {f"loss.weights.{head}": (0, inf) for head in config.loss.weights if head != "hm"})
    settings = config.model
    require_choice("model.node", settings.node, NODES)
    require_choice("test.matching", config.test.matching, MATCHINGS)
    require_choice("test.metric", config.test.metric or METRICS[0], METRICS)
    for name in settings.heads:
        require_choice("head in model.heads", name, heads.CHOICES)
    for key, length in (("data.size", 2), ("data.generated.size", 2), ("model.radar.pillar", 3)):
        if len(config[key]) != length:
            raise UsageError(f"{key} must be {length} numbers, not {config[key]}.")
    require_as_many_ids(config.data)
    present, radar, history = heads.loss_weights(config).keys(), settings.radar.enabled, settings.history.frames
    if not present & {"wh", "ltrb", "ltrb_amodal"}:
        raise UsageError("loss.weights.wh=0 leaves no head for the boxes. Add ltrb to model.heads.")
    stride, solid = model.coarsest_stride(config), present & {"dep", "dim", "rot"}
    for clash, first, second, advice in (
        (
            not 2 <= len(settings.depths) == len(settings.widths) - 2,
            "model.depths",
            "model.widths",
            "Give two or more depths, and two widths more.",
        ),
        (any(side % stride for side in config.data.size), "data.size", "model.widths", f"Use multiples of {stride}."),
        (
            radar and (len(solid) < 3 or "wh" not in present),
            "model.radar.enabled",
            "model.heads",
            "It needs ddd and wh.",
        ),
        (history and "tracking" not in settings.heads, "model.history.frames", "model.heads", "It needs tracking."),
        (history and radar, "model.history.frames", "model.radar.enabled", "Choose one variant."),
        (settings.padnet.enabled and history, "model.padnet.enabled", "model.history.frames", "Choose one variant."),
        (settings.padnet.enabled and radar, "model.padnet.enabled", "model.radar.enabled", "Choose one variant."),
    ):
        if clash:
            refuse_together(config, first, second, advice)
