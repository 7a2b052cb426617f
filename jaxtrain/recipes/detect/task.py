"""The recipe as the engine sees it."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import with_whole_numbers
from jaxtrain.config.validation import require_bounds
from jaxtrain.data.boxes.classes import ids_of, require_as_many_ids
from jaxtrain.data.boxes.listing import FORMATS
from jaxtrain.data.boxes.precision import COCO_METRICS
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.hooks.tally import Tally
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import FirstWeightsKey, Task, Terms
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.detect import losses, metrics, model
from jaxtrain.recipes.detect.boxes import STRIDES
from jaxtrain.recipes.detect.data import Examples, training_categories
from jaxtrain.recipes.detect.evaluate import Evaluator
from jaxtrain.recipes.detect.inference import programs
from jaxtrain.recipes.detect.pictures import training_batch
from jaxtrain.recipes.detect.predict import predict

_SHARES = ("mosaic", "nine_tiles", "mixup", "plain_ratio", "translate", "hsv", "flip")
_BOUNDS = {
    **{f"augment.{key}": (0, 1) for key in _SHARES},
    **{f"test.{key}": (0, 1) for key in ("threshold", "nms", "shown_from")},
    **dict.fromkeys(
        ("loss.weights.obj", "loss.weights.cls", "loss.weights.box", "data.limit", "data.min_box"), (0, inf)
    ),
    **dict.fromkeys(("augment.size_every", "test.batch_size", "test.per_level"), (1, inf)),
    **dict.fromkeys(("data.generated.train", "data.generated.test"), (1, inf)),
    "data.generated.size": (32, 4096),
    "data.max_objects": (1, 10_000),
    "data.val_share": (0, 0.99),
    "augment.scale": (0, 0.99),
    "augment.rotation": (0, 180),
    "augment.shear": (0, 44),
    "augment.perspective": (0, 0.001),
}


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    config = with_whole_numbers(config, "augment.sizes", "data.class_ids")
    _check(config)
    categories = cache(partial(training_categories, config.data))
    terms = Terms([f"loss_{name}" for name in config.loss.weights], shared="fpn.head_conv_1.convs.0.kernel")
    return Task(
        from_data={
            "data.classes": lambda: list(categories().values()),
            "data.class_ids": lambda: ids_of(config.data.classes, categories()),
        },
        init=partial(model.random_variables, config),
        pretrained=partial(model.pretrained_backbone, config.model.pretrained),
        replaceable_tensors=("cls_preds.*",),
        objectives={"detect": make_objective(config, partial(losses.detection_loss, config), terms=terms)},
        phase=partial(losses.size_at, config),
        source=partial(Examples, config),
        evaluator=partial(Evaluator, config),
        metric=config.test.metric,
        hooks=lambda: [
            Tally(
                "dropped",
                "data/dropped_boxes",
                f"boxes were left out so far, past data.max_objects={config.data.max_objects}",
            )
        ],
        pictures=lambda variables, batch: training_batch(config, batch),
        preview=partial(training_batch, config),
        predict=partial(predict, config),
        programs=partial(programs, config),
        score=lambda path: Evaluator(config).score_file(path),
        may_change_on_resume=(FirstWeightsKey("model.pretrained"), "test.batch_size"),
        memory_settings=("data.size", "augment.sizes", "test.batch_size"),
    )


def _check(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    require_choice("model.name", config.model.name, model.SIZES)
    require_choice("data.format", config.data.format, ["auto", *FORMATS])
    require_choice("test.metric", config.test.metric, [*COCO_METRICS[:3], metrics.VOC_METRIC])
    sides = {"data.size": [config.data.size], "test.size": [config.test.size], "augment.sizes": config.augment.sizes}
    for key, values in sides.items():
        if any(side % STRIDES[-1] or not 32 <= side <= 4096 for side in values):
            raise UsageError(f"{key} must be in multiples of {STRIDES[-1]} up to 4096, not {config[key]}.")
    if len(config.augment.hsv) != 3:
        raise UsageError(f"augment.hsv must be three numbers, not {config.augment.hsv}.")
    require_as_many_ids(config.data)
