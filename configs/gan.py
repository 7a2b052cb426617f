"""Lightweight GAN: images like those in a folder, from as few as a hundred.

Presets are a recipe, a version and an optimiser: `configs/gan.py:published,sle`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets


def defaults() -> ConfigDict:
    """Returns the defaults of the original's command line."""
    config = base_config()
    config.update(task="jaxtrain.recipes.gan.task:make_task", steps=150_000, batch_size=40, accumulate=4)
    config.update(log_every=50, picture_every=1000)
    config.optimizer.update(name="adam", lr=2e-4, betas=[0.5, 0.9])
    config.schedule.update(name="constant", warmup_ratio=0.0)
    config.ema.update(decay=0.995, rule="periodic", match=["*.generator.*"])
    config.discriminator = dict(
        lr_scale=1.0,  # The discriminator's learning rate, as a multiple of the generator's.
    )
    config.model = dict(
        latent_size=256,  # The dimension of the generator's latent vector.
        widest=512,  # The maximum number of channels in a feature map.
        # How the generator's small maps gate the channels of its large ones: global_context, or sle for skip-layer
        # excitation.
        gate="global_context",
        spatial_gates=False,  # Whether each block of the generator also has a spatial gate.
        attention=[32],  # The resolutions at which both networks apply self-attention.
        attention_heads=8,  # The number of heads in each attention layer, including the discriminator's shape branch.
        antialias=False,  # Whether feature maps are blurred where their resolution changes.
        logit_side=1,  # The side of the discriminator's grid of logits: 1 or 5.
    )
    config.loss = dict(
        penalty=10.0,  # The weight of the discriminator's gradient penalty at real images; 0 turns it off.
        penalty_every=4,  # The gradient penalty is applied once in this many steps.
        top_k_decay=0.99,  # Top-k training: the fraction of samples that train the generator decays by this per epoch.
        top_k_least=0.5,  # The smallest fraction of its samples that the generator learns from.
    )
    config.augment = dict(
        # The differentiable augmentations, in order: any of color, translation, cutout, offset, offset_h and offset_v.
        kinds=["cutout", "translation"],
        chance=-1.0,  # The probability that a batch is augmented; if negative, at most 0.3 and less with more images.
    )
    config.data.update(
        size=256,  # The side of the square images: a power of two from 32 to 1024.
        colours="rgb",  # The images' channels: rgb, rgba or grey.
        crop_chance=0.0,  # The probability of a random resized crop instead of the centre crop.
        drop_last=True,
        train_split="",  # The folder inside `data.root` to train on; empty means all of the root.
        split="",  # The folder inside `data.root` that generated images are compared with; empty means all of the root.
        images=0,  # The number of training images; 0 counts them.
        generated=dict(
            train=2000,  # The number of synthetic training images, used while `data.root` is empty.
        ),
    )
    config.test = dict(
        inception="",  # The path of pytorch-fid's Inception weights, with which the score is FID.
        extractor="random",  # The feature network if `test.inception` is empty: random, resnet18 or `file.py:function`.
        images=12_800,  # The number of generated images in a score, and the maximum number of real ones.
        batch_size=16,  # The batch size in evaluation and prediction.
        seed=0,  # The seed of the latents in evaluation, prediction and sample grids.
        grid=8,  # The number of images along each side of a sample grid.
        early_picture_every=100,  # The steps between sample grids before step `test.early_steps`.
        early_steps=20_000,  # Until this step, a sample grid is also drawn every `test.early_picture_every` steps.
        samples=64,  # The number of separate images that `predict` writes.
        interpolation_frames=100,  # The number of frames in the latent interpolation that `predict` writes; 0 skips it.
        save_frames=False,  # Whether `predict` also writes each frame of the interpolation as a file.
    )
    return config


# Our settings for a CPU: narrow networks at 32x32, with a higher learning rate and an EMA that suits a short run.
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
    "small": {
        **ON_A_CPU,
        "steps": 2000,
        "schedule.warmup_ratio": 0.05,
        "eval_every": 500,
        "test.early_steps": 0,
        "picture_every": 500,
    },
    "published": {},
    # A smoke test that takes seconds.
    "smoke": {
        **ON_A_CPU,
        "steps": 40,
        "optimizer.lr": 3e-3,
        # Without a warm-up, each of Adam's first steps would amplify rounding errors fiftyfold.
        "schedule.warmup_ratio": 0.15,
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
# The metric by which the contract test sees that training works. Adversarial losses need not fall.
FALLING = "train/discriminator/reconstruction"


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    recipe, version, optimizer = choose_presets(preset, recipe=RECIPES, version=VERSIONS, optimizer=OPTIMIZERS)
    overrides = RECIPES[recipe or "quick"] | VERSIONS.get(version, {}) | OPTIMIZERS.get(optimizer, {})
    config.update_from_flattened_dict(overrides)
    return config.lock()
