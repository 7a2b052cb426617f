"""Image classification and regression.

Presets are a model, a recipe, or both: `configs/classify.py:resnet18,finetune`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import UsageError, base_config
from jaxtrain.config import choose_presets
from jaxtrain.config.pretrained import PRETRAINED
from jaxtrain.data.labelled.settings import data_settings


def defaults() -> ConfigDict:
    config = base_config()
    config.update(task="jaxtrain.recipes.classify.task:make_task", batch_size=64, history=True)
    config.model = dict(
        name="resnet20",  # The backbone: a name such as resnet18, or a `file.py:function` that builds one.
        pretrained="",  # A hub name or a file with weights to fine-tune; empty trains from scratch.
        probe=False,  # Whether only the last layer is trained, on a frozen backbone (a linear probe).
        init="own",  # The kernels' initialiser: own (each layer's default), xavier, he, lecun or orthogonal.
        dropout=0.0,  # The dropout rate before the last layer.
        shared_bn=True,  # Whether BatchNorm is synchronised across devices.
        train_outputs=[],  # Functions (`file.py:function`) that transform the outputs in training.
        test_outputs=[],  # Functions (`file.py:function`) that transform the outputs in evaluation and prediction.
    )
    config.loss = dict(
        # The loss: cross_entropy, binary_cross_entropy, mse, l1, huber, `file.py:function`, or auto to choose by
        # `data.kind`.
        name="auto",
        smoothing=0.0,  # The amount of label smoothing.
    )
    config.mix = dict(
        mixup=0.0,  # Mixup draws its ratio from Beta(alpha, alpha) with this alpha, usually 1; 0 turns Mixup off.
        cutmix=0.0,  # CutMix draws its ratio from Beta(alpha, alpha) with this alpha, usually 1; 0 turns CutMix off.
        chance=1.0,  # The probability of applying Mixup or CutMix.
        switch=0.5,  # The probability of choosing CutMix when Mixup is on too.
        mode="batch",  # Whether the mixing is drawn once per batch, per pair or per element.
    )
    config.data.update(data_settings())
    config.test = dict(
        batch_size=100,  # The batch size in evaluation and prediction.
        # The metrics to report, of which the first decides the best checkpoint; empty means accuracy and macro_f1, or
        # mae and rmse in regression.
        metrics=[],
        errors=[],  # The names of your own metrics for which lower is better.
        batch_statistics=False,  # Whether BatchNorm uses each test batch's statistics instead of its running ones.
        top_k=3,  # The number of classes that predictions.csv lists with their probabilities.
        number_classes_from=-1,  # The first class's number in predictions.csv; -1 writes the classes' names.
    )
    return config


SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.decay_vectors": True, "data.drop_last": True}
IMAGENET_TRANSFORMS = {
    "data.train_transforms": ["random_resized_crop", "flip"],
    "data.test_transforms": ["resize=1.143", "centre_crop"],
}

MODELS = ("resnet8", "resnet20", *PRETRAINED)
RECIPES: dict[str, dict] = {
    # Our recipe for training from scratch on a few hundred small images, on a CPU.
    "small": {
        "model.name": "resnet8",
        "steps": 600,
        "eval_every": 150,
        "optimizer.lr": 4e-3,
        "optimizer.weight_decay": 0.05,
    },
    # Our recipe for fine-tuning ImageNet weights. It freezes the first layers, which cost the most and matter least.
    "finetune": {
        "model.name": "resnet18",
        "steps": 200,
        "eval_every": 50,
        "batch_size": 32,
        "optimizer.lr": 5e-4,
        "optimizer.weight_decay": 0.05,
        "optimizer.groups": dict(head=dict(match=["fc.*"], lr_scale=10.0)),
        "data.size": 128,
        "data.train_transforms": ["resize", "cache", "random_resized_crop=0.6", "flip"],
    },
    # Our linear probe. A ridge regression fits the last layer before the first step, so a few steps suffice.
    "probe": {
        "model.probe": True,
        "steps": 5,
        "batch_size": 16,
        "optimizer.lr": 2e-5,
        "data.size": 224,
        "data.train_transforms": ["resize_bicubic", "centre_crop", "flip"],
        "data.test_transforms": ["resize_bicubic", "centre_crop"],
        "test.batch_size": 20,
    },
    # The CIFAR-10 schedule of He et al. (2016).
    "cifar": {
        **SGD,
        "steps": 64_000,
        "batch_size": 128,
        "eval_epochs": 1.0,
        "optimizer.weight_decay": 1e-4,
        "optimizer.nesterov": False,
        "schedule.name": "multistep",
        "schedule.milestones": [32_000, 48_000],
        "schedule.warmup_ratio": 0.0,
    },
    # The ImageNet schedule of He et al. (2016).
    "imagenet": {
        **SGD,
        **IMAGENET_TRANSFORMS,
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
    # A smoke test that takes seconds.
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
    if not recipe and model in PRETRAINED and PRETRAINED[model].is_transformer:
        recipe = "probe"  # From scratch, a transformer learns nothing in a short run.
    config.update_from_flattened_dict(RECIPES[recipe or "quick"])
    if recipe in ("finetune", "probe"):
        if model and model not in PRETRAINED:
            raise UsageError(f"The presets {model} and {recipe} cannot go together: {model} has no ImageNet weights.")
        model = model or ("dinov2" if recipe == "probe" else "resnet18")
        config.model.pretrained = PRETRAINED[model].weights
    if recipe == "finetune":
        config.optimizer.frozen = list(PRETRAINED[model].first_layers)
        if PRETRAINED[model].is_transformer:
            config.optimizer.update(lr=2e-5, clip=1.0)
            config.optimizer.groups.head.lr_scale = 100.0
    if model:
        config.model.name = PRETRAINED[model].backbone if model in PRETRAINED else model
    return config.lock()
