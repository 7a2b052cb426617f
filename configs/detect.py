"""Object detection with FreeYOLO.

Presets choose a size, a pretrained backbone and a training recipe, as in `configs/detect.py:nano,coco` or
`configs/detect.py:resnet18,small`. The default is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets
from jaxtrain.config.pretrained import PRETRAINED
from jaxtrain.data.boxes.classes import COCO_CLASSES, COCO_IDS, VOC_CLASSES


def defaults() -> ConfigDict:
    """Returns the published training recipe of the nano and tiny models."""
    config = base_config()
    config.update(task="jaxtrain.recipes.detect.task:make_task", batch_size=64, accumulate=4, history=True)
    config.update(epochs=301.0, eval_epochs=10.0, log_every=10)
    config.optimizer.update(name="sgd", lr=0.01, summed=True)
    config.optimizer.weight_decay = 1.25e-4  # The weight decay, which the original sets to 5e-4 / `accumulate`.
    config.schedule.update(name="whole_cosine", per_epoch=True, min_lr=5e-4, rest_ratio=15 / 301)
    config.schedule.update(warmup_ratio=1 / 301, warmup_start=0.00066667)
    config.ema.update(decay=0.9999, rule="ramp")
    config.model = dict(
        name="tiny",  # The size of the network: pico, nano, tiny, large or huge.
        backbone="",  # A backbone such as resnet18, or a `file.py:function`. If empty, it is the size's own.
        pretrained="",  # The backbone's weights, as a hub name or a file. If empty, it starts from random weights.
        shared_bn=False,  # Whether BatchNorm is synchronised, taking its statistics over all devices.
    )
    config.loss = dict(
        weights=dict(
            obj=1.0,  # The weight of the objectness loss.
            cls=1.0,  # The weight of the classification loss.
            box=5.0,  # The weight of the GIoU box loss.
        ),
    )
    config.data.update(
        format="auto",  # The format of the labels: coco, voc, yolo, labelme, or auto to recognise it.
        train_split="train",  # The split to train on. `A+B` joins two splits.
        val_share=0.15,  # The fraction of the images that is held out if the data has only a training split.
        classes=[],  # The names of the classes. If empty, they are those of the training split.
        class_ids=[],  # The `category_id` of each class in result files. If empty, the training split decides.
        size=640,  # The side of a training example in pixels, a multiple of 32.
        min_box=8.0,  # A box is trained on only if its short side exceeds this many pixels after augmentation.
        max_objects=300,  # The most boxes in a training example. Any more are dropped at random and counted.
        limit=0,  # Only this many images from the start of each split are used. 0 uses all.
        drop_last=True,
        threads=8,
        # The synthetic data that is used while `data.root` is empty.
        generated=dict(
            train=1000,  # The number of generated training images.
            test=100,  # The number of generated held-out images.
            size=128,  # The side of a generated image in pixels.
        ),
    )
    config.augment = dict(
        mosaic=1.0,  # The probability that an example is a mosaic of several images.
        nine_tiles=0.2,  # The probability that a mosaic has nine images instead of four.
        mixup=0.05,  # The probability that a mosaic is blended with a second one.
        plain_ratio=14 / 301,  # The fraction of the run, at its end, that has no mosaics and no mixup.
        translate=0.1,  # The largest random translation, as a fraction of the image's side.
        scale=0.5,  # Images are scaled by a random factor from 1 - `scale` to 1 + `scale`.
        rotation=0.0,  # The largest random rotation, in degrees.
        shear=0.0,  # The largest random shear, in degrees.
        perspective=0.0,  # The largest random perspective coefficient, in the last row of the homography.
        hsv=[0.015, 0.7, 0.4],  # The largest relative changes of hue, saturation and value.
        flip=0.5,  # The probability of a horizontal flip.
        vertical_flip=0.0,  # The probability of a vertical flip, which suits microscopy and aerial images.
        # The sides that multi-scale training resizes batches to. Each compiles once. If empty, `data.size` is kept.
        sizes=list(range(320, 641, 32)),
        size_every=10,  # The number of micro-batches after which multi-scale training draws a new size.
    )
    config.test = dict(
        metric="AP",  # The score that selects the best checkpoint: AP, AP50, AP75 or VOC_AP.
        size=640,  # The long side that images are resized to in evaluation and prediction.
        square=False,  # Whether every image is padded to a square, which compiles once and changes scores slightly.
        flip=False,  # Whether the outputs are averaged with those for the mirrored image, in twice the time.
        batch_size=8,  # The batch size in evaluation and prediction.
        per_level=1000,  # The number of candidates that each pyramid level keeps before NMS.
        threshold=0.005,  # A detection is kept only if its score exceeds this.
        nms=0.6,  # The IoU above which NMS removes the lower-scoring of two boxes of one class.
        shown_from=0.35,  # The lowest score of a detection that is drawn in pictures and videos.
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
    "huge": {**LARGE, "accumulate": 8, "optimizer.weight_decay": 6.25e-5},
}
FINE_TUNING = {
    "epochs": 101.0,
    "optimizer.lr": 1e-3,
    "schedule.min_lr": 5e-5,
    "schedule.warmup_ratio": 1 / 101,
    "schedule.rest_ratio": 15 / 101,
    "augment.plain_ratio": 14 / 101,
}
# The CPU presets are not the original's: they are short runs of AdamW on small images of one size.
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
NO_AUGMENTATION = {
    "augment.mosaic": 0.0,
    "augment.translate": 0.0,
    "augment.scale": 0.0,
    "augment.flip": 0.0,
    "augment.hsv": [0.0, 0.0, 0.0],
}
RECIPES: dict[str, dict] = {
    "quick": {
        **ON_A_CPU,
        "steps": 500,
        "data.size": 128,
        "data.max_objects": 30,
        "test.size": 128,
        "test.metric": "AP50",
    },
    "small": {**ON_A_CPU, "steps": 2000, "eval_every": 500},
    # Overfitting 16 training images checks the data, and says nothing about accuracy.
    "fit": {
        **ON_A_CPU,
        **NO_AUGMENTATION,
        "steps": 600,
        "data.limit": 16,
        "data.split": "train",
        "test.metric": "AP50",
    },
    "published": {},
    "finetune": FINE_TUNING,
    "coco": {"data.classes": COCO_CLASSES, "data.class_ids": COCO_IDS},
    "voc": {
        "data.classes": VOC_CLASSES,
        "data.train_split": "VOC2007/trainval+VOC2012/trainval",
        "data.split": "VOC2007/test",
        "test.metric": "VOC_AP",
    },
    "widerface": {**FINE_TUNING, "augment.mosaic": 0.5, "augment.mixup": 0.0, "data.min_box": 1.0},
    "crowdhuman": FINE_TUNING,
    # The smoke test checks in a few seconds that everything runs.
    "smoke": {
        **ON_A_CPU,
        **NO_AUGMENTATION,
        "steps": 30,
        "model.shared_bn": True,
        # Training only the heads compiles quickly. The patterns name tensors and not modules, so that the frozen
        # BatchNorms still use and update the batch's statistics.
        "optimizer.frozen": [
            f"{part}.*.{tensor}" for part in ("backbone", "neck", "fpn") for tensor in ("kernel", "scale", "bias")
        ],
        "optimizer.lr": 1e-2,
        "data.size": 64,
        "data.max_objects": 4,
        "data.generated": dict(train=8, test=4, size=64),
        "test.size": 64,
        "test.batch_size": 4,
    },
}
# What changes in `small` when the backbone is pretrained, and each step costs more.
SMALL_FINE_TUNING = {
    "steps": 1100,
    "eval_every": 550,
    "batch_size": 4,
    "optimizer.lr": 2e-3,
    "augment.mosaic": 0.5,
    "augment.scale": 0.2,
    "augment.hsv": [0.015, 0.4, 0.2],
    "test.flip": True,
    "test.nms": 0.5,
}
PRESETS = (*MODELS, *PRETRAINED, *RECIPES)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    model, backbone, recipe = choose_presets(preset, model=MODELS, backbone=PRETRAINED, recipe=RECIPES)
    recipe = recipe or ("small" if backbone else "published" if model else "quick")
    config.update_from_flattened_dict(MODELS.get(model, {}) | RECIPES[recipe])
    if model:
        config.model.name = model
    if backbone:
        config.update_from_flattened_dict(PRETRAINED[backbone].settings("backbone", convnet_lr_scale=0.25))
        config.update_from_flattened_dict(SMALL_FINE_TUNING if recipe == "small" else {})
        if PRETRAINED[backbone].is_transformer:  # A group's scale does not lower `min_lr`, which is too high for these.
            config.schedule.update(min_lr=0.0, final_ratio=0.05)
    elif recipe in ("finetune", "widerface", "crowdhuman"):
        config.follows = f"detect:{config.model.name},coco"
    if not backbone and config.model.name != "pico":
        config.published_at = "https://github.com/yjh0410/FreeYOLO/releases/tag/weight"
    return config.lock()
