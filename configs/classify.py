"""Image classification and regression.

Presets are a model, a recipe, or both: `configs/classify.py:resnet18,finetune`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import UsageError, base_config
from jaxtrain.config import choose_presets
from jaxtrain.data.labelled.settings import data_settings


def defaults() -> ConfigDict:
    config = base_config()
    config.task = "jaxtrain.recipes.classify.task:make_task"
    config.batch_size, config.history = 64, True
    config.model = dict(
        name="resnet20",  # Or `file.py:function` that builds a backbone.
        pretrained="",  # A hub name or a file.
        init="own",  # Of the kernels: own, xavier, he, lecun or orthogonal.
        dropout=0.0,  # Before the last layer.
        shared_bn=True,  # BatchNorm takes its statistics over all devices.
        train_outputs=[],  # Each a `file.py:function` that the outputs go through in training,
        test_outputs=[],  # or in evaluation and prediction.
    )
    config.loss = dict(name="auto", smoothing=0.0)  # `auto` follows `data.kind`; `smoothing` is of the labels.
    config.mix = dict(
        mixup=0.0,  # The alpha of the Beta distribution that the share is drawn from, usually 1; 0: off.
        cutmix=0.0,  # Likewise.
        chance=1.0,  # The chance of any mixing.
        switch=0.5,  # The chance of CutMix when both are on.
        mode="batch",  # What gets a share of its own: each batch, pair or element.
    )
    config.data.update(data_settings())
    config.test = dict(
        batch_size=100,  # In evaluation and prediction.
        metrics=[],  # The first decides the best checkpoint; empty: accuracy and macro_f1, or mae and rmse.
        errors=[],  # Those of your own metrics that should fall.
        batch_statistics=False,  # BatchNorm uses the batch's statistics instead of its running ones.
        number_classes_from=-1,  # predictions.csv gives numbers from this one on; -1: names.
    )
    return config


SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.decay_vectors": True, "data.drop_last": True}
PHOTOS = {
    "data.train_transforms": ["random_resized_crop", "flip"],
    "data.test_transforms": ["resize=1.143", "centre_crop"],
}

MODELS = ("resnet8", "resnet20", "resnet18", "resnet34", "resnet50")
RECIPES: dict[str, dict] = {
    # Ours: a few hundred small images, on a CPU.
    "small": {
        "model.name": "resnet8",
        "steps": 600,
        "optimizer.lr": 4e-3,
        "optimizer.weight_decay": 0.05,
    },
    # Ours: from ImageNet weights, with the layers that cost the most and matter the least frozen.
    "finetune": {
        "model.name": "resnet18",
        "steps": 200,
        "batch_size": 32,
        "optimizer.lr": 5e-4,
        "optimizer.weight_decay": 0.05,
        "optimizer.groups": dict(head=dict(match=["fc.*"], lr_scale=10.0)),
        "optimizer.frozen": ["conv1.*", "bn1.*", "layer1.*"],
        "data.size": 128,
        "data.train_transforms": ["resize", "cache", "random_resized_crop=0.6", "flip"],
    },
    # The schedules of He et al. (2016).
    "cifar": SGD
    | {
        "steps": 64_000,
        "batch_size": 128,
        "eval_epochs": 1.0,
        "optimizer.weight_decay": 1e-4,
        "optimizer.nesterov": False,
        "schedule.name": "multistep",
        "schedule.milestones": [32_000, 48_000],
        "schedule.warmup_ratio": 0.0,
    },
    "imagenet": SGD
    | PHOTOS
    | {
        "model.name": "resnet50",
        "epochs": 90.0,
        "batch_size": 256,
        "eval_epochs": 1.0,
        "optimizer.weight_decay": 1e-4,
        "optimizer.nesterov": False,
        "schedule.name": "step",
        "schedule.per_epoch": True,
        "schedule.warmup_ratio": 0.0,
        "data.size": 224,
        "data.split": "val",
        "data.threads": 16,
    },
    # A check of seconds that everything runs.
    "smoke": {
        "model.name": "resnet8",
        "steps": 30,
        "batch_size": 10,
        "optimizer.lr": 5e-3,
        "data.size": 12,
        "data.generated.train": 20,
        "data.generated.test": 10,
        "test.batch_size": 10,
    },
}
RECIPES["quick"] = RECIPES["small"]
PRESETS = (*MODELS, *RECIPES)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    model, recipe = choose_presets(preset, model=MODELS, recipe=RECIPES)
    config.update_from_flattened_dict(RECIPES[recipe or "quick"] | ({"model.name": model} if model else {}))
    if recipe == "finetune":
        if config.model.name in ("resnet8", "resnet20"):
            raise UsageError(f"The presets {model} and finetune cannot go together: {model} has no ImageNet weights.")
        config.model.pretrained = f"timm/{config.model.name}.a1_in1k"
    return config.lock()
