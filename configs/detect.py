"""Object detection with FreeYOLO.

Presets are a model, a recipe, or both: `configs/detect.py:nano,coco`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets
from jaxtrain.data.boxes.classes import COCO_CLASSES, COCO_IDS, VOC_CLASSES


def defaults() -> ConfigDict:
    """The published recipe of nano and tiny."""
    config = base_config()
    config.update(task="jaxtrain.recipes.detect.task:make_task", batch_size=64, accumulate=4, history=True)
    config.update(epochs=301.0, eval_epochs=10.0, log_every=10)
    config.optimizer.update(name="sgd", lr=0.01, summed=True)
    config.optimizer.weight_decay = 1.25e-4  # The original's is 5e-4 / accumulate.
    config.schedule.update(name="whole_cosine", per_epoch=True, min_lr=5e-4, rest_ratio=15 / 301)
    config.schedule.update(warmup_ratio=1 / 301, warmup_start=0.00066667)
    config.ema.update(decay=0.9999, rule="ramp")
    config.model = dict(
        name="tiny",  # pico, nano, tiny, large or huge.
        pretrained="",  # A file with the backbone's weights.
        shared_bn=False,  # BatchNorm takes its statistics over all devices.
    )
    config.loss = dict(weights=dict(obj=1.0, cls=1.0, box=5.0))  # Of objectness, class and box.
    config.data.update(
        format="auto",  # Or coco, voc or yolo.
        train_split="train",  # A+B joins two.
        val_share=0.15,  # The share of the images that is held out if the data has only a training split.
        classes=[],  # Their names; empty: those of the training split.
        class_ids=[],  # What outputs call them.
        size=640,  # The side of a training example.
        min_box=8.0,  # A box's shorter side must exceed this after augmentation, to be trained on.
        max_objects=300,  # In an example. More are left out and counted.
        limit=0,  # Use only the first so many images of each split; 0: all.
        drop_last=True,
        threads=8,
        generated=dict(train=1000, test=100, size=128),  # Used while `root` is empty.
    )
    config.augment = dict(
        mosaic=1.0,  # Chances, like the next two and `flip`.
        nine_tiles=0.2,  # That a mosaic has nine images, not four.
        mixup=0.05,  # That a second mosaic is blended in.
        plain_ratio=14 / 301,  # The share of the run, at its end, without mosaics and mixup.
        translate=0.1,  # At most, as a share of the side.
        scale=0.5,  # At most, as a share of the size.
        rotation=0.0,  # In degrees, like the shear.
        shear=0.0,  # At most.
        perspective=0.0,  # The largest entry of the homography's last row.
        hsv=[0.015, 0.7, 0.4],  # The largest changes of hue, saturation and value, as shares.
        flip=0.5,  # Left to right.
        sizes=list(range(320, 641, 32)),  # Batches are resized to these, and each compiles once; empty: not at all.
        size_every=10,  # Micro-batches between two draws.
    )
    config.test = dict(
        metric="AP",  # Decides the best checkpoint; or AP50, AP75 or VOC_AP.
        size=640,  # An image's long side in evaluation and prediction.
        square=False,  # Pad every image to one shape, which compiles once and changes scores slightly.
        batch_size=8,  # In evaluation and prediction.
        per_level=1000,  # Candidates that each level keeps.
        threshold=0.005,  # The lowest score that is kept.
        nms=0.6,  # The overlap above which the weaker of two boxes goes.
        shown_from=0.35,  # The lowest score in pictures.
    )
    return config


LARGE = {
    "data.size": 800,
    "augment.sizes": list(range(320, 801, 32)),
    "augment.mixup": 0.15,
    "augment.translate": 0.2,
    "augment.scale": 0.9,
}
MODELS: dict[str, dict] = {
    "pico": {},
    "nano": {},
    "tiny": {},
    "large": LARGE,
    "huge": LARGE | {"accumulate": 8, "optimizer.weight_decay": 6.25e-5},
}
FINE_TUNING = {
    "epochs": 101.0,
    "optimizer.lr": 1e-3,
    "schedule.min_lr": 5e-5,
    "schedule.warmup_ratio": 1 / 101,
    "schedule.rest_ratio": 15 / 101,
    "augment.plain_ratio": 14 / 101,
}
# Ours: a short run of AdamW on small images of one size.
ON_A_CPU = {
    "model.name": "pico",
    "epochs": 0.0,
    "eval_epochs": 0.0,
    "batch_size": 8,
    "accumulate": 1,
    "optimizer.name": "adamw",
    "optimizer.lr": 3e-3,
    "optimizer.weight_decay": 0.01,
    "optimizer.summed": False,
    "schedule.per_epoch": False,
    "schedule.min_lr": 1e-4,
    "schedule.warmup_ratio": 0.05,
    "ema.decay": 0.98,
    "ema.ramp": 100,
    "data.size": 320,
    "data.min_box": 2.0,
    "data.max_objects": 100,
    "data.drop_last": False,
    "data.threads": 2,
    "augment.sizes": [],
    "augment.mixup": 0.0,
    "augment.plain_ratio": 0.3,
    "test.size": 320,
    "test.square": True,
}
UNAUGMENTED = {f"augment.{key}": 0.0 for key in ("mosaic", "translate", "scale", "flip")} | {"augment.hsv": [0.0] * 3}
RECIPES: dict[str, dict] = {
    "quick": ON_A_CPU
    | {"steps": 500, "data.size": 128, "data.max_objects": 30, "test.size": 128, "test.metric": "AP50"},
    "small": ON_A_CPU | {"steps": 2000, "eval_every": 500},
    # Whether a model can learn 16 training images by heart, which checks the data and says nothing of accuracy.
    "fit": ON_A_CPU | UNAUGMENTED | {"steps": 600, "data.limit": 16, "data.split": "train", "test.metric": "AP50"},
    "published": {},
    "finetune": FINE_TUNING,
    "coco": {"data.classes": COCO_CLASSES, "data.class_ids": COCO_IDS},
    "voc": {
        "data.classes": VOC_CLASSES,
        "data.train_split": "VOC2007/trainval+VOC2012/trainval",
        "data.split": "VOC2007/test",
        "test.metric": "VOC_AP",
    },
    "widerface": FINE_TUNING | {"augment.mosaic": 0.5, "augment.mixup": 0.0, "data.min_box": 1.0},
    "crowdhuman": FINE_TUNING,
    # A check of seconds that everything runs.
    "smoke": ON_A_CPU
    | UNAUGMENTED
    | {
        "steps": 30,
        "model.shared_bn": True,
        # Only the heads learn, which compiles quickly. Named by their tensors, the other BatchNorms stay live.
        "optimizer.frozen": [f"{a}.*.{b}" for a in ("backbone", "neck", "fpn") for b in ("kernel", "scale", "bias")],
        "optimizer.lr": 1e-2,
        "data.size": 64,
        "data.max_objects": 4,
        "data.generated": dict(train=8, test=4, size=64),
        "test.size": 64,
        "test.batch_size": 4,
    },
}
PRESETS = (*MODELS, *RECIPES)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    model, recipe = choose_presets(preset, model=MODELS, recipe=RECIPES)
    recipe = recipe or ("published" if model else "quick")
    config.update_from_flattened_dict(
        MODELS.get(model, {}) | RECIPES[recipe] | ({"model.name": model} if model else {})
    )
    if recipe in ("finetune", "widerface", "crowdhuman"):
        config.follows = f"detect:{config.model.name},coco"
    return config.lock()
