"""Video deblurring with PVDNet, which looks at its own last output through a frozen flow network.

Presets are a recipe and a size: `configs/deblur.py:published,large`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config, load_config
from jaxtrain.config import choose_presets, flatten
from jaxtrain.data.motion.settings import blur_settings


def defaults() -> ConfigDict:
    config = base_config()
    config.task = "jaxtrain.recipes.deblur.task:make_task"
    config.optimizer.name = "adam"
    config.model = dict(
        width=64,  # Channels at full size.
        deep_width=128,  # Of the blocks at a quarter of the size.
        blocks=12,  # Residual ones, at that size.
        differences=False,  # Ours: the network sees its inputs less the local brightness, and learns faster.
        aligned=False,  # Ours: it sees both neighbours warped onto the frame, and may mix them into its output.
        start_neutral=False,  # Ours: the first output is the input.
    )
    config.loss = dict(name="mse")  # Or mae, or psnr, which weighs each frame as the score does.
    config.flow = dict(
        weights="",  # A run of `flow`, its export, or BIMNet's weights.
        config="",  # What makes them,
        train_first=False,  # and whether this run does so, in a folder inside its own,
        steps=0,  # for so many steps; 0: as that config says.
        model={},  # That network's shape, as in `flow`.
    )
    config.data.update(blur_settings(), clip_length=13)  # One update for each frame of a clip.
    config.test = dict(clips=24, frames=8, size=[192, 256])  # Of synthetic blur. Paired videos are scored whole.
    return config


ON_A_CPU = {
    "model": dict(width=16, deep_width=32, blocks=3, differences=True, aligned=True, start_neutral=True),
    **{"optimizer.lr": 1e-3, "optimizer.clip": 1.0, "loss.name": "psnr", "data.crop": 48, "data.clip_length": 4},
}
PUBLISHED = {
    **{"steps": 600_000, "eval_epochs": 1.0, "picture_every": 1000, "data.flip": 0.0, "data.reverse": 0.0},
    "optimizer": dict(name="radam", lr=1e-4, weight_decay=0.01, decay_vectors=True, clip=1.0),
    "checkpoint": dict(keep=1, keep_best=10),
    "schedule.warmup_ratio": 0.0,
}
RECIPES: dict[str, dict] = {
    "quick": ON_A_CPU
    | {"steps": 400, "flow.train_first": True, "flow.steps": 250, "test": dict(clips=12, frames=4, size=[96, 128])},
    "small": ON_A_CPU | {"steps": 5500},
    # PVDNet's two schedules, and the same authors' earlier loop.
    "published": PUBLISHED
    | {"schedule": dict(name="multicosine", milestones=[50_000, 150_000, 300_000, 450_000], min_lr=1e-7)},
    "stepped": PUBLISHED | {"schedule": dict(name="multistep", milestones=[400_000], gamma=0.25)},
    "template": {
        **{"epochs": 10_000.0, "eval_epochs": 1.0, "picture_every": 20, "batch_size": 1, "optimizer.lr": 5e-5},
        "schedule": dict(name="step", per_epoch=True, gamma=0.7, every=10, warmup_ratio=0.0),
        "checkpoint": dict(epochs=1.0, keep=1, keep_best=10),
        **{"data.flip": 0.0, "picture_keep": 500},
    },
    # A check of seconds that everything runs.
    "smoke": {
        **{"steps": 30, "batch_size": 4, "optimizer.lr": 3e-3, "flow.train_first": True},
        **{"data.crop": 16, "data.clip_length": 4, "data.generated": dict(count=4, size=32)},
        **{"model": dict(width=4, deep_width=4, blocks=1), "test": dict(clips=1, frames=2, size=[16, 24])},
        **{"data.motion.speed": [0.0, 1.0], "data.blur.shake": [0.0, 0.0]},
    },
}
FLOWS = {"quick": "flow:quick,teacher", "small": "flow:small,teacher", "smoke": "flow:smoke"}
MODELS = {"large": dict(deep_width=192, blocks=24)}
PRESETS = (*RECIPES, *MODELS)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    recipe, model = choose_presets(preset, recipe=RECIPES, size=MODELS)
    recipe = recipe or ("published" if model else "quick")
    config.update_from_flattened_dict(flatten(RECIPES[recipe]) | flatten(MODELS.get(model, {}), "model."))
    config.flow.config = FLOWS.get(recipe, "flow:published,teacher")
    config.flow.model = load_config(config.flow.config).model.to_dict()
    return config.lock()
