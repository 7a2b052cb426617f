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
        name="agunet",  # The network: agunet (a U-Net with attention gates), unet, mlp or identity.
        width=64,  # The U-Net's number of channels at full resolution.
        levels=5,  # The U-Net's number of resolutions; small patches get fewer.
        norm="instance",  # The U-Net's normalisation: instance, batch or none.
        activation="leaky_relu",  # The hidden layers' activation: leaky_relu, relu, elu, gelu, tanh or sigmoid.
        dropout=0.0,  # The U-Net's channel dropout rate.
        residual=False,  # Whether the network predicts a correction to its input; the original has no such option.
    )
    config.critic = dict(
        name="none",  # The discriminator: none, dcgan (convolutional) or dense (one linear layer).
        weight=0.0,  # The weight of the adversarial term in the model's loss; with 0, a critic is still trained.
        repeats=1,  # The number of critic updates before each update of the model.
        lr=2e-4,  # The constant learning rate of the critic's Adam optimiser.
        width=0,  # The number of channels in the dcgan critic's first layer; 0 uses `model.width`.
        blocks=1,  # The number of strided convolutions after the dcgan critic's first one.
        dropout=0.2,  # The dcgan critic's channel dropout rate.
        label_smoothing=False,  # Whether the critic's labels are moved towards each other by noise of up to 0.1.
    )
    config.loss = dict(
        name="bce",  # The reconstruction loss: bce, mse, mae, ssim or `file.py:function`.
    )
    config.data.update(
        match="*",  # A glob pattern that selects the files to use under `data.root`.
        size=[64, 64],  # A patch's height and width; empty uses those of the first scan's slices.
        # The model's input channels: 1 treats each MRI sequence or colour separately, and 0 takes as many together as
        # the first scan has.
        channels=0,
        patches_per_scan=500,  # The number of patches drawn from each scan in an epoch; 0 takes one from each slice.
        slice_axis=1,  # The axis along which a volume is sliced; the original uses 0 for its `warp` scans.
        peak=1.0,  # The voxel value that is full brightness; 0 uses each input's own range, for its target too.
        floor=0.0,  # The voxel value that is black, such as -1024 for CT.
        clip=False,  # Whether to accept a volume that loses much when its values below `data.floor` are clipped.
        val_share=0.2,  # The fraction of the scans that is held out for validation.
        test_share=0.1,  # The fraction of the scans that is held out for one test after training.
        cached_gb=16.0,  # The gigabytes of decoded scans that each split may keep in memory.
        generated=dict(
            count=200,  # The number of synthetic images, used while `data.root` is empty.
            size=96,  # The side of each synthetic image, in pixels.
        ),
    )
    # How low-resolution inputs are simulated if `data.root` holds no pairs.
    config.degrade = dict(
        factors=[4.0],  # The downsampling factors, of which each scan gets one at random.
        blur=0.4,  # The sigma of the Gaussian blur before downsampling, as a fraction of the factor.
        along="plane",  # The axes that lose resolution: plane (rows and columns), or one of slices, rows and columns.
        noise=0.01,  # The standard deviation of the added noise, where 1 is full brightness.
    )
    config.test = dict(
        metric="psnr",  # The score that decides the best checkpoint: psnr, ssim, mae, nmse or loss.
        stride=0,  # The sliding window's stride over a whole scan; 0 means half a patch.
        batch_size=32,  # The number of patches in a batch in evaluation and prediction.
    )
    return config


BY_EPOCH = {
    "epochs": 100.0,
    "eval_epochs": 1.0,
    "schedule.name": "step",
    "schedule.per_epoch": True,
    "schedule.warmup_ratio": 0.0,
}
# Our settings for a CPU: a small residual network without instance norm, which would discard the input's brightness.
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
    # The training loop of the authors' earlier code.
    "published": BY_EPOCH | {"schedule.gamma": 0.7, "schedule.every": 5},
    # The authors' released code, which trains on whole slices and stops early.
    "release": {
        **BY_EPOCH,
        "schedule.gamma": 0.5,
        "schedule.every": 20,
        "early_stop.patience": 10,
        "early_stop.grace": 50,
        "test.metric": "loss",
        "data.size": [],
        "data.patches_per_scan": 0,
    },
    # A smoke test that takes seconds.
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
    if model:
        config.model.name = model
    if critic:
        config.critic.update(name=critic, weight=0.1 if recipe in ("published", "release") else 0.01)
    return config.lock()
