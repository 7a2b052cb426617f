"""Builds the detection `Task` from a config, and checks that config."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import with_int_lists
from jaxtrain.config.validation import require_bounds
from jaxtrain.data.boxes.classes import category_ids_for, check_class_ids
from jaxtrain.data.boxes.listing import FORMATS
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.hooks.tally import Tally
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import FirstWeightsKey, Task, Terms
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.recipes.detect.boxes import STRIDES
from jaxtrain.recipes.detect.data import DetectionSource, training_categories
from jaxtrain.recipes.detect.evaluate import Evaluator
from jaxtrain.recipes.detect.inference import export_programs
from jaxtrain.recipes.detect.losses import LossSettings, detection_loss, input_size_at
from jaxtrain.recipes.detect.metrics import VOC_METRIC
from jaxtrain.recipes.detect.model import SIZES, init_variables, load_pretrained_backbone, make_model
from jaxtrain.recipes.detect.pictures import draw_training_batch
from jaxtrain.recipes.detect.predict import predict

_METRICS = ("AP", "AP50", "AP75", VOC_METRIC)
_MAX_SIDE = 4096
_BOUNDS = {
    "augment.mosaic": (0, 1),
    "augment.nine_tiles": (0, 1),
    "augment.mixup": (0, 1),
    "augment.plain_ratio": (0, 1),
    "augment.translate": (0, 1),
    "augment.scale": (0, 0.99),
    "augment.rotation": (0, 180),
    "augment.shear": (0, 44),
    "augment.perspective": (0, 0.001),
    "augment.hsv": (0, 1),
    "augment.flip": (0, 1),
    "augment.vertical_flip": (0, 1),
    "augment.size_every": (1, inf),
    "data.limit": (0, inf),
    "data.min_box": (0, inf),
    "data.max_objects": (1, 10_000),
    "data.val_share": (0, 0.99),
    "data.generated.train": (1, inf),
    "data.generated.test": (1, inf),
    "data.generated.size": (32, _MAX_SIDE),
    "loss.weights.obj": (0, inf),
    "loss.weights.cls": (0, inf),
    "loss.weights.box": (0, inf),
    "test.batch_size": (1, inf),
    "test.per_level": (1, inf),
    "test.threshold": (0, 1),
    "test.nms": (0, 1),
    "test.shown_from": (0, 1),
}


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    config = with_int_lists(config, "augment.sizes", "data.class_ids")
    _check_config(config)
    model = make_model(config)
    loss = partial(detection_loss, model, LossSettings.from_config(config))
    terms = Terms([f"loss_{name}" for name in config.loss.weights], shared="fpn.head_conv_1.convs.0.kernel")
    categories = cache(partial(training_categories, config.data))
    dropped_warning = f"boxes were left out so far, past data.max_objects={config.data.max_objects}"
    return Task(
        from_data={
            "data.classes": lambda: list(categories().values()),
            "data.class_ids": lambda: category_ids_for(config.data.classes, categories()),
        },
        init=partial(init_variables, model),
        pretrained=partial(load_pretrained_backbone, model, config.model.pretrained),
        replaceable_tensors=("cls_preds.*",),
        objectives={"detect": make_objective(config, loss, terms=terms)},
        phase=partial(input_size_at, config),
        source=partial(DetectionSource, config),
        evaluator=partial(Evaluator, config),
        metric=config.test.metric,
        hooks=lambda: [Tally("dropped", "data/dropped_boxes", dropped_warning)],
        pictures=lambda variables, batch: draw_training_batch(config, batch),
        preview=partial(draw_training_batch, config),
        predict=partial(predict, config),
        programs=partial(export_programs, config),
        score=lambda path: Evaluator(config).score_file(path),
        may_change_on_resume=(FirstWeightsKey("model.pretrained"), "test.batch_size"),
        memory_settings=("data.size", "augment.sizes", "test.batch_size"),
    )


def _check_config(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    require_choice("model.name", config.model.name, SIZES)
    if config.model.backbone:
        find_backbone("model.backbone", config.model.backbone)
    require_choice("data.format", config.data.format, ["auto", *FORMATS])
    require_choice("test.metric", config.test.metric, _METRICS)
    stride = STRIDES[-1]
    sides = {"data.size": [config.data.size], "test.size": [config.test.size], "augment.sizes": config.augment.sizes}
    for key, values in sides.items():
        if any(side % stride or not stride <= side <= _MAX_SIDE for side in values):
            raise UsageError(f"{key} must be in multiples of {stride} up to {_MAX_SIDE}, not {config[key]}.")
    if len(config.augment.hsv) != 3:
        raise UsageError(f"augment.hsv must be three numbers, not {config.augment.hsv}.")
    check_class_ids(config.data)
