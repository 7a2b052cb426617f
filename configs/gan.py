"""Lightweight GAN: images like those in a folder, from as few as a hundred.

Presets are a recipe, a version and an optimiser: `configs/gan.py:published,sle`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets


def defaults() -> ConfigDict:
    """Those of the original's command line."""
    config = base_config()
    config.update(task="jaxtrain.recipes.gan.task:make_task", steps=150_000, batch_size=40, accumulate=4)
    config.update(log_every=50, picture_every=1000)
    config.optimizer.update(name="adam", lr=2e-4, betas=[0.5, 0.9])
    config.schedule.update(name="constant", warmup_ratio=0.0)
    config.ema.update(decay=0.995, rule="periodic", match=["*.generator.*"])
    config.discriminator = dict(lr_scale=1.0)  # Its rate, as a multiple of the generator's.
    config.model = dict(
        latent_size=256,  # Numbers that an image is made from.
        widest=512,  # The most channels that a map has.
        gate="global_context",  # How small maps gate the channels of large ones; or sle.
        spatial_gates=False,  # The generator also gates positions.
        attention=[32],  # The sides of the maps that get it, in both networks.
        attention_heads=8,  # There, and in the discriminator's shape branch.
        antialias=False,  # Blur where a map changes its size.
        logit_side=1,  # The discriminator's verdict is 1x1 or 5x5.
    )
    config.loss = dict(
        penalty=10.0,  # On the gradient of the discriminator by real images.
        penalty_every=4,  # Steps.
        top_k_decay=0.99,  # Per epoch, of the share of its best images that the generator learns from.
        top_k_least=0.5,  # The floor of that share.
    )
    config.augment = dict(
        kinds=["cutout", "translation"],  # Also color, offset, offset_h and offset_v.
        chance=-1.0,  # Negative: by the number of images, at most 0.3.
    )
    config.data.update(
        size=256,  # The images' side.
        colours="rgb",  # Or rgba or grey.
        crop_chance=0.0,  # The chance of a random crop instead of the central one.
        drop_last=True,
        train_split="",  # A folder inside `root` to train on; empty: all of it.
        split="",  # A folder inside `root` that generated images are compared with; empty: all of it.
        images=0,  # How many there are to train on; 0: counted.
        generated=dict(train=2000),  # Used while `root` is empty.
    )
    config.test = dict(
        inception="",  # pytorch-fid's weights file. With it the score is FID.
        extractor="random",  # Without it: random, resnet18 or `file.py:function`.
        images=12_800,  # Generated for a score, and the most real ones.
        batch_size=16,  # In evaluation and prediction.
        seed=0,  # Of their latents.
        grid=8,  # Images along a side.
        early_picture_every=100,  # Samples are drawn so often
        early_steps=20_000,  # until this step.
        samples=64,  # Written one by one by `predict`.
        interpolation_frames=100,  # Of its walk through the latents; 0: none.
        save_frames=False,  # It writes them one by one too.
    )
    return config


# Ours: narrow networks at 32x32, with a higher rate and an average that suits a short run.
ON_A_CPU = {
    "batch_size": 8,
    "accumulate": 1,
    "optimizer.lr": 1e-3,
    "schedule.name": "half_cosine",
    "ema.rule": "warmup",
    "ema.decay": 0.99,
    "model.latent_size": 64,
    "model.widest": 64,
    "model.attention": [],
    "model.attention_heads": 1,
    "model.logit_side": 5,
    "data.size": 32,
    "data.drop_last": False,
    "test.images": 512,
}
RECIPES: dict[str, dict] = {
    "quick": ON_A_CPU | {"steps": 700},
    "small": ON_A_CPU | {"steps": 2000, "eval_every": 500, "test.early_steps": 0, "picture_every": 500},
    "published": {},
    # A check of seconds that everything runs.
    "smoke": ON_A_CPU
    | {
        "steps": 40,
        "optimizer.lr": 3e-3,
        "schedule.warmup_ratio": 0.15,  # Adam's first steps at that rate would multiply rounding errors fiftyfold each.
        "schedule.warmup_start": 0.02,
        "batch_size": 4,
        "model.latent_size": 8,
        "model.widest": 16,
        "loss.penalty_every": 1,
        "data.generated.train": 4,
        "test.images": 16,
        "test.grid": 2,
        "test.samples": 4,
        "test.interpolation_frames": 3,
    },
}
VERSIONS: dict[str, dict] = {"global_context": {}, "sle": {"model.gate": "sle", "model.spatial_gates": True}}
OPTIMIZERS = {"adabelief": {"optimizer.name": "rectified_adabelief", "optimizer.epsilon": 1e-16}}
PRESETS = (*RECIPES, *VERSIONS, *OPTIMIZERS)
FALLING = "train/discriminator/reconstruction"  # The adversarial losses need not fall.


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    recipe, version, optimizer = choose_presets(preset, recipe=RECIPES, version=VERSIONS, optimizer=OPTIMIZERS)
    chosen = RECIPES[recipe or "quick"] | VERSIONS.get(version, {}) | OPTIMIZERS.get(optimizer, {})
    config.update_from_flattened_dict(chosen)
    return config.lock()
