"""Video deblurring with PVDNet, which looks at its own last output through a frozen flow network.

A preset names a recipe and a size, as in `configs/deblur.py:published,large`. Without one, this is the quick start.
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
        width=64,  # The number of channels at full resolution.
        deep_width=128,  # The number of channels in the residual blocks, which run at a quarter of the resolution.
        blocks=12,  # The number of residual blocks.
        differences=False,  # Subtract the local brightness from the inputs, to learn faster. The original does not.
        # Warp both neighbours onto the current frame, and let the network blend them into its output. The original
        # does not.
        aligned=False,
        start_neutral=False,  # Initialise the last layer to zero, so that the untrained network returns its input.
    )
    config.loss = dict(
        name="mse",  # The loss: mse, mae, or psnr, which weighs each frame as the PSNR score does.
    )
    config.flow = dict(
        weights="",  # The frozen flow network: a run of the `flow` recipe, its export, or BIMNet's weights.
        config="",  # The config that trains the flow network.
        train_first=False,  # If `flow.weights` is empty, train the flow network first, in a folder inside this run's.
        steps=0,  # How many steps `flow.train_first` trains for. With 0, `flow.config` decides.
    )
    config.data.update(
        blur_settings(),
        clip_length=13,  # The number of frames in a training clip. Each frame is one training step.
    )
    config.test = dict(
        clips=24,  # How many held-out clips with synthetic blur are scored. Paired videos are scored whole instead.
        frames=8,  # The number of frames in each synthetic held-out clip.
        size=[192, 256],  # The height and width of the synthetic held-out clips.
    )
    return config


def flow_architecture(flow_config: str) -> dict:
    """Returns the `model` section of a config of the `flow` recipe."""
    model = load_config(flow_config).model
    return dict(
        width=model.width,  # The multiplier on the flow network's channel counts.
        coarsest=model.coarsest,  # The pyramid level where the flow network starts.
        finest=model.finest,  # The pyramid level where the flow network stops.
        normalised=model.normalised,  # Whether the flow network normalises features before correlating them.
        sparse=model.sparse,  # Whether the flow network's cost volumes skip every second position at levels 2 and 3.
        start_neutral=model.start_neutral,  # Whether the flow network is initialised to predict no motion.
    )


ON_A_CPU = {
    "model": dict(width=16, deep_width=32, blocks=3, differences=True, aligned=True, start_neutral=True),
    "loss.name": "psnr",
    "optimizer": dict(lr=1e-3, clip=1.0),
    "data": dict(crop=48, clip_length=4),
}
PUBLISHED = {
    "steps": 600_000,
    "optimizer": dict(name="radam", lr=1e-4, weight_decay=0.01, decay_vectors=True, clip=1.0),
    "schedule.warmup_ratio": 0.0,
    "data": dict(flip=0.0, reverse=0.0),
    "eval_epochs": 1.0,
    "picture_every": 1000,
    "checkpoint": dict(keep=1, keep_best=10),
}
RECIPES: dict[str, dict] = {
    "quick": {
        **ON_A_CPU,
        "steps": 400,
        "flow": dict(train_first=True, steps=250),
        "test": dict(clips=12, frames=4, size=[96, 128]),
    },
    "small": {**ON_A_CPU, "steps": 5500, "eval_every": 1100},
    # PVDNet has two learning-rate schedules: a cosine with restarts, and a single step down.
    "published": {
        **PUBLISHED,
        "schedule": dict(name="multicosine", milestones=[50_000, 150_000, 300_000, 450_000], min_lr=1e-7),
    },
    "stepped": {
        **PUBLISHED,
        "schedule": dict(name="multistep", milestones=[400_000], gamma=0.25),
    },
    # These are the settings of an earlier training loop by PVDNet's authors.
    "template": {
        "epochs": 10_000.0,
        "batch_size": 1,
        "optimizer.lr": 5e-5,
        "schedule": dict(name="step", per_epoch=True, gamma=0.7, every=10, warmup_ratio=0.0),
        "data.flip": 0.0,
        "eval_epochs": 1.0,
        "picture_every": 20,
        "picture_keep": 500,
        "checkpoint": dict(epochs=1.0, keep=1, keep_best=10),
    },
    # The smoke test checks in seconds that everything runs.
    "smoke": {
        "steps": 30,
        "batch_size": 4,
        "model": dict(width=4, deep_width=4, blocks=1),
        "optimizer.lr": 3e-3,
        "flow.train_first": True,
        "data": dict(crop=16, clip_length=4, generated=dict(count=4, size=32)),
        "data.motion.speed": [0.0, 1.0],
        "data.blur.shake": [0.0, 0.0],
        "test": dict(clips=1, frames=2, size=[16, 24]),
    },
}
FLOW_CONFIGS = {"quick": "flow:quick,teacher", "small": "flow:small,teacher", "smoke": "flow:smoke"}
SIZES = {"large": {"model": dict(deep_width=192, blocks=24)}}
PRESETS = (*RECIPES, *SIZES)


def get_config(preset: str = "") -> ConfigDict:
    recipe, size = choose_presets(preset, recipe=RECIPES, size=SIZES)
    if not recipe:
        recipe = "published" if size else "quick"

    config = defaults()
    config.update_from_flattened_dict(flatten(RECIPES[recipe]))
    if size:
        config.update_from_flattened_dict(flatten(SIZES[size]))
    if recipe in ("published", "stepped"):
        config.published_at = "https://github.com/codeslake/PVDNet"
    config.flow.config = FLOW_CONFIGS.get(recipe, "flow:published,teacher")
    config.flow.model = flow_architecture(config.flow.config)
    return config.lock()
