"""Super-resolution of MRI scans and photographs, with or without a critic.

Presets are a recipe, a model and a critic: `configs/superres.py:published,unet,dcgan`. With none, this is the quick
start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets


def defaults() -> ConfigDict:
    config = base_config()
    config.update(task="jaxtrain.recipes.superres.task:make_task", seed=42, batch_size=32, history=True)
    config.optimizer.update(name="adam", lr=1e-3)
    config.model = dict(
        name="agunet",  # Or unet, mlp or identity.
        width=64,  # Channels at full size.
        levels=5,  # Fewer if the patches are small.
        norm="instance",  # Or batch or none.
        activation="leaky_relu",  # Of its hidden layers.
        dropout=0.0,  # In the U-Nets.
        residual=False,  # Ours: the network corrects its input, rather than paint the output anew.
    )
    config.critic = dict(
        name="none",  # Or dcgan or dense.
        weight=0.0,  # Of its verdict in the model's loss. With 0 it is still trained and reported.
        repeats=1,  # Its updates before each of the model's.
        lr=2e-4,  # Of its Adam, constant.
        width=0,  # 0: the model's.
        blocks=1,  # Of dcgan.
        dropout=0.2,  # Its rate.
        label_smoothing=False,  # Its targets get noise.
    )
    config.loss = dict(name="bce")  # Or mse, mae, ssim or `file.py:function`.
    config.data.update(
        match="*",  # The files under `root` to use.
        size=[64, 64],  # A patch's height and width; empty: those of the first scan's slices.
        channels=0,  # 1: each sequence or colour on its own; 0: as many as the first scan has, together.
        patches_per_scan=500,  # In an epoch; 0: one from each slice.
        slice_axis=1,  # The original's is 0 for its `warp` scans.
        peak=1.0,  # Full brightness in a volume; 0: each input's own range, which its target shares.
        floor=0.0,  # The value that is black in a volume, such as -1024 for CT.
        clip=False,  # Cut off values below `floor`. Otherwise a volume that would lose much by that is refused.
        val_share=0.2,  # Of the scans, held out for evaluation,
        test_share=0.1,  # and for one test at the end.
        cached_gb=16.0,  # Decoded scans are held in memory up to this total.
        generated=dict(count=200, size=96),  # Used while `root` is empty.
    )
    # How inputs are made from sharp files, if `root` holds no pairs.
    config.degrade = dict(
        factors=[4.0],  # Of subsampling. Each scan gets one of them.
        blur=0.4,  # The Gaussian's sigma, as a share of the factor.
        along="plane",  # Or one axis, like thick slices: slices, rows or columns.
        noise=0.01,
    )
    config.test = dict(
        metric="psnr",  # Decides the best checkpoint; or ssim, mae, nmse or loss.
        stride=0,  # Between the patches of a whole scan; 0: half a patch.
        batch_size=32,  # Patches at once.
    )
    return config


BY_EPOCH = {
    "epochs": 100.0,
    "eval_epochs": 1.0,
    "schedule.name": "step",
    "schedule.per_epoch": True,
    "schedule.warmup_ratio": 0.0,
}
# Ours: a small network that keeps the input's brightness, which instance norm would discard.
ON_A_CPU = {
    "batch_size": 16,
    "optimizer.lr": 2e-3,
    "model.width": 16,
    "model.levels": 3,
    "model.norm": "none",
    "model.residual": True,
    "loss.name": "mae",
    "data.size": [32, 32],
    "data.patches_per_scan": 20,
}
RECIPES: dict[str, dict] = {
    "quick": ON_A_CPU | {"steps": 1000},
    "small": ON_A_CPU | {"steps": 4000, "eval_every": 500},
    # The authors' earlier loop, and their release.
    "published": BY_EPOCH | {"schedule.gamma": 0.7, "schedule.every": 5},
    "release": BY_EPOCH
    | {
        "schedule.gamma": 0.5,
        "schedule.every": 20,
        "early_stop.patience": 10,
        "early_stop.grace": 50,
        "test.metric": "loss",
        "data.size": [],
        "data.patches_per_scan": 0,
    },
    # A check of seconds that everything runs.
    "smoke": {
        "steps": 30,
        "batch_size": 8,
        "optimizer.lr": 2e-2,
        "model.width": 4,
        "model.levels": 2,
        "model.norm": "batch",
        "critic.name": "dcgan",
        "critic.weight": 0.001,
        "loss.name": "mse",
        "data.size": [16, 16],
        "data.patches_per_scan": 4,
        "data.generated": dict(count=10, size=24),
        "test.batch_size": 8,
    },
}
MODELS = ("agunet", "unet", "mlp", "identity")
CRITICS = ("dcgan", "dense")
PRESETS = (*RECIPES, *MODELS, *CRITICS)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    recipe, model, critic = choose_presets(preset, recipe=RECIPES, model=MODELS, critic=CRITICS)
    config.update_from_flattened_dict(RECIPES[recipe or "quick"])
    config.model.name = model or config.model.name
    if critic:
        config.critic.update(name=critic, weight=0.1 if recipe in ("published", "release") else 0.01)
    return config.lock()
