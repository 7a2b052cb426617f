"""Builds the tracking `Task` from a config, and checks that config."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import with_int_lists
from jaxtrain.config.validation import refuse_together, require_bounds
from jaxtrain.data.boxes.classes import category_ids_for, check_class_ids
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import FirstWeightsKey, Task
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.recipes.track.data import TrackingSource
from jaxtrain.recipes.track.evaluate import METRICS, Evaluator, is_tracking
from jaxtrain.recipes.track.heads import BOX_3D_HEADS, HEAD_GROUPS
from jaxtrain.recipes.track.inference import Predictor
from jaxtrain.recipes.track.layouts.listing import list_split, with_model_classes
from jaxtrain.recipes.track.losses import LossSettings, describe_terms, tracking_loss
from jaxtrain.recipes.track.model import ModelSettings, init_variables
from jaxtrain.recipes.track.neck import NODE_KERNELS
from jaxtrain.recipes.track.pictures import draw_example
from jaxtrain.recipes.track.predict import predict
from jaxtrain.recipes.track.pretrained import REPLACEABLE_TENSORS, adapt_original_tensors, load_pretrained_backbone
from jaxtrain.recipes.track.tracker import MATCHERS

_POSITIVE = (1e-6, inf)
_BOUNDS = {
    "augment.shift": (0, 1),
    "augment.scale": (0, 0.9),
    "augment.rotation_std": (0, 90),
    "augment.flip": (0, 1),
    "augment.colour": (0, 1),
    "augment.frame_gap": (0, inf),
    "augment.prior.jitter": (0, 1),
    "augment.prior.lost": (0, 1),
    "augment.prior.false": (0, 1),
    "data.size": (32, 4096),
    "data.max_objects": (1, 10_000),
    "data.val_share": (0, 0.99),
    "data.min_visibility": (0, 1),
    "data.focal_length": (0, inf),
    "data.limit": (0, inf),
    "data.share": (1e-9, 1),
    "data.generated.train": (1, inf),
    "data.generated.test": (1, inf),
    "data.generated.frames": (1, inf),
    "data.generated.size": (32, 4096),
    "loss.weights.hm": _POSITIVE,
    "model.widths": (1, 4096),
    "model.depths": (1, 4),
    "model.head_width": (1, 4096),
    "model.history.frames": (0, inf),
    "model.history.slots": (1, 4096),
    "model.history.forget": (0, 1),
    "model.history.sharpness": (0, inf),
    "model.radar.max_distance": _POSITIVE,
    "model.radar.depth_unit": _POSITIVE,
    "model.radar.pillar": _POSITIVE,
    "model.padnet.first_stage_weight": (0, inf),
    "test.top_k": (1, 4096),
    "test.threshold": (0, 1),
    "test.new_threshold": (0, 1),
    "test.prior_threshold": (0, 1),
    "test.detection_threshold": (0, 1),
    "test.max_age": (0, inf),
    "test.nms_distance": (0, inf),
    "test.shown_from": (0, 1),
    "test.blend": (0, 1),
}
_LIST_LENGTHS = {"data.size": 2, "data.generated.size": 2, "model.radar.pillar": 3}


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    config = with_int_lists(config, "data.class_ids")
    _check_values(config)
    model = ModelSettings.from_config(config)
    _check_model(config, model)
    loss_settings = LossSettings.from_config(config)
    loss = partial(tracking_loss, model, loss_settings)
    predictor = Predictor(config)
    training_set = cache(partial(list_split, config, training=True))
    return Task(
        from_data={
            "data.classes": lambda: list(training_set().categories.values()),
            "data.class_ids": lambda: category_ids_for(config.data.classes, training_set().categories),
            "test.metric": lambda: "MOTA" if is_tracking(config, training_set()) else "AP",
        },
        init=partial(init_variables, model),
        pretrained=partial(load_pretrained_backbone, model.backbone, config.model.pretrained),
        replaceable_tensors=REPLACEABLE_TENSORS,
        weights_depend_on=("model.history.sharpness",) if model.history.frames else (),
        adapt_tensors=partial(adapt_original_tensors, model),
        objectives={"track": make_objective(config, loss, terms=describe_terms(model, loss_settings))},
        source=partial(_open_training_source, config),
        evaluator=partial(Evaluator, config, predictor),
        metric=config.test.metric,
        higher_is_better=config.test.metric not in ("depth_error", "loss"),
        pictures=lambda variables, batch: draw_example(config, batch, predictor, variables),
        preview=partial(draw_example, config),
        predict=partial(predict, config, predictor),
        score=lambda path: Evaluator(config, predictor).score_files(path),
        may_change_on_resume=(FirstWeightsKey("model.pretrained"),),
        memory_settings=("data.size", "model.history.frames"),
    )


def _open_training_source(config: ConfigDict) -> TrackingSource:
    dataset = with_model_classes(list_split(config, training=True), config.data.classes)
    return TrackingSource(config, dataset)


def _check_values(config: ConfigDict) -> None:
    """Refuses any setting that is invalid on its own."""
    weight_bounds = {f"loss.weights.{head}": (0, inf) for head in config.loss.weights}
    require_bounds(config, weight_bounds | _BOUNDS)
    if config.model.backbone:
        find_backbone("model.backbone", config.model.backbone)
    require_choice("model.node", config.model.node, NODE_KERNELS)
    require_choice("test.matching", config.test.matching, MATCHERS)
    if config.test.metric:
        require_choice("test.metric", config.test.metric, METRICS)
    for name in config.model.heads:
        require_choice("head in model.heads", name, HEAD_GROUPS)
    for key, length in _LIST_LENGTHS.items():
        if len(config[key]) != length:
            raise UsageError(f"{key} must be {length} numbers, not {config[key]}.")
    check_class_ids(config.data)


def _check_model(config: ConfigDict, model: ModelSettings) -> None:
    """Refuses combinations of settings that make no working network."""
    heads = set(model.head_names)
    if heads.isdisjoint({"wh", "ltrb", "ltrb_amodal"}):
        raise UsageError("loss.weights.wh=0 leaves no head for the boxes. Add ltrb to model.heads.")
    if len(model.depths) < 2 or len(model.widths) != len(model.depths) + 2:
        refuse_together(config, "model.depths", "model.widths", "Give two or more depths, and two widths more.")
    if any(side % model.coarsest_stride for side in config.data.size):
        refuse_together(config, "data.size", "model.widths", f"Use multiples of {model.coarsest_stride}.")
    if model.radar.enabled and not heads.issuperset({*BOX_3D_HEADS, "wh"}):
        refuse_together(config, "model.radar.enabled", "model.heads", "It needs ddd and wh.")
    if model.history.frames and not model.is_tracker:
        refuse_together(config, "model.history.frames", "model.heads", "It needs tracking.")
    variant_keys = ("model.padnet.enabled", "model.history.frames", "model.radar.enabled")
    chosen = [key for key in variant_keys if config[key]]
    if len(chosen) > 1:
        refuse_together(config, chosen[-2], chosen[-1], "Choose one variant.")
