"""The recipe as the engine sees it."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config import require_bounds, with_overrides
from jaxtrain.data.boxes.listing import FORMATS
from jaxtrain.engine.optimizer import make_objective
from jaxtrain.engine.task import Task
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.detect import losses, metrics, model
from jaxtrain.recipes.detect.boxes import STRIDES
from jaxtrain.recipes.detect.data import CountDropped, Examples, training_categories
from jaxtrain.recipes.detect.evaluate import Evaluator
from jaxtrain.recipes.detect.pictures import training_batch
from jaxtrain.recipes.detect.predict import predict

_SHARES = ("mosaic", "nine_tiles", "mixup", "plain_ratio", "translate", "hsv", "flip")
_BOUNDS = {
    **{f"augment.{key}": (0, 1) for key in _SHARES},
    **{f"test.{key}": (0, 1) for key in ("threshold", "nms", "shown_from")},
    **dict.fromkeys(("loss.obj", "loss.cls", "loss.box", "data.limit", "data.min_box"), (0, inf)),
    **dict.fromkeys(("augment.size_every", "test.batch_size", "test.per_level"), (1, inf)),
    **dict.fromkeys(("data.generated.train", "data.generated.test"), (1, inf)),
    "data.generated.size": (32, 4096),
    "data.max_boxes": (1, 10_000),
    "augment.scale": (0, 0.99),
    "augment.rotation": (0, 180),
    "augment.shear": (0, 44),
    "augment.perspective": (0, 0.001),
}


def make_task(config: ConfigDict) -> Task:
    config = with_overrides(config, {key: _whole_numbers(config, key) for key in ("augment.sizes", "data.class_ids")})
    _check(config)
    categories = cache(partial(training_categories, config.data))
    return Task(
        from_data={
            "data.classes": lambda: list(categories().values()),
            "data.class_ids": lambda: _ids_of(config.data.classes, categories()),
        },
        init=partial(model.random_variables, config),
        pretrained=partial(model.pretrained_backbone, config.model.pretrained),
        class_tensors=("cls_preds.*",),
        objectives={"detect": make_objective(config, partial(losses.detection_loss, config))},
        phase=partial(losses.size_at, config),
        source=partial(Examples, config),
        evaluator=partial(Evaluator, config),
        metric=config.test.metric,
        hooks=lambda: [CountDropped()],
        pictures=lambda variables, batch: training_batch(config, batch),
        preview=partial(training_batch, config),
        predict=partial(predict, config),
        score=lambda path: Evaluator(config).score_file(path),
        memory_settings=("data.size", "augment.sizes", "test.batch_size"),
    )


def _ids_of(names: list[str], categories: dict[int, str]) -> list[int]:
    """The data's own, unless the config names classes that it lacks."""
    if names in ([], list(categories.values())):
        return list(categories)
    ids = {name: id for id, name in categories.items()}
    return [ids[name] for name in names] if set(names) <= set(ids) else list(range(1, len(names) + 1))


def _whole_numbers(config: ConfigDict, key: str) -> list[int]:
    """An override of an empty list arrives as text."""
    if not all(str(item).isdecimal() for item in config[key]):
        raise UsageError(f"{key} must be whole numbers, not {config[key]}.")
    return list(map(int, config[key]))


def _check(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    require_choice("model.name", config.model.name, model.SIZES)
    require_choice("data.format", config.data.format, ["auto", *FORMATS])
    require_choice("test.metric", config.test.metric, [*metrics.COCO_METRICS[:3], metrics.VOC_METRIC])
    sides = {"data.size": [config.data.size], "test.size": [config.test.size], "augment.sizes": config.augment.sizes}
    for key, values in sides.items():
        if any(side % STRIDES[-1] or not 32 <= side <= 4096 for side in values):
            raise UsageError(f"{key} must be in multiples of {STRIDES[-1]} up to 4096, not {config[key]}.")
    if len(config.augment.hsv) != 3:
        raise UsageError(f"augment.hsv must be three numbers, not {config.augment.hsv}.")
    names, ids = config.data.classes, config.data.class_ids
    if names and ids and not len(names) == len(ids) == len(set(ids)):
        raise UsageError(
            f"data.classes has {len(names)} names, and data.class_ids must have as many distinct ids: {ids}."
        )
