"""Optical flow that blur does not disturb: LiteFlowNet as a supervised teacher, and then as its student.

A preset names a size and a stage. Train `configs/flow.py:small,teacher` first, and then a student with one of its
losses, such as `small,image`. Without a preset, this is the quick start, which trains both.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets, flatten
from jaxtrain.data.motion.settings import blur_settings


def defaults() -> ConfigDict:
    config = base_config()
    config.task = "jaxtrain.recipes.flow.task:make_task"
    config.optimizer.name = "adam"
    config.model = dict(
        width=1.0,  # The multiplier on LiteFlowNet's channel counts.
        coarsest=6,  # The pyramid level where estimation starts. Level l has 1 / 2^(l - 1) of the frame's size.
        finest=2,  # The pyramid level where estimation stops. Its flow is upsampled to the frame's size.
        normalised=False,  # Centre and normalise the features before correlating them. The original does not.
        sparse=True,  # Compute the cost volumes of levels 2 and 3 at every second position only.
        start_neutral=True,  # Initialise the flow layers to zero, so that the untrained network predicts no motion.
    )
    config.teacher = dict(
        # A run of the `teacher` stage, its export, or LiteFlowNet's weights. The student is initialised from them.
        weights="",
        config="",  # The config that trains the teacher.
        train_first=False,  # If `teacher.weights` is empty, train the teacher first, in a folder inside this run's.
    )
    config.loss = dict(
        name="image",  # The student's loss (image, image_ss or flow_only), or `supervised` to train the teacher.
        # Use PVDNet's photometric loss, which masks the target frame instead of matching the teacher's validity mask.
        masked_target=False,
    )
    config.data.update(
        blur_settings(),
        gap=1,  # How many frames apart the two frames of a pair are.
    )
    config.test = dict(
        pairs=200,  # How many held-out pairs are scored. With 0, there is one for every frame.
        size=[256, 256],  # The height and width of synthetic held-out pairs. Paired videos are cropped to `data.crop`.
    )
    return config


ON_A_CPU = {
    "batch_size": 4,
    "model.normalised": True,
    "model.sparse": False,
    "optimizer.lr": 2e-4,
    "optimizer.clip": 30.0,
    "data.crop": 64,
    "test.size": [128, 128],
}
SIZES: dict[str, dict] = {
    "quick": {
        **ON_A_CPU,
        "steps": 150,
        "model": dict(width=0.375, coarsest=3, finest=3),
        "teacher.train_first": True,
        "test.pairs": 50,
    },
    "small": {
        **ON_A_CPU,
        "steps": 1000,
        "eval_every": 250,
        "model": dict(width=0.25, coarsest=4),
        "optimizer.lr": 4e-4,
    },
    "published": {
        "epochs": 10_000.0,
        "batch_size": 10,
        "optimizer.lr": 1e-5,
        "schedule": dict(name="step", per_epoch=True, gamma=0.8, every=10, warmup_ratio=0.0),
        "data.gap": 3,
        "eval_epochs": 1.0,
        "test.pairs": 0,
        "picture_every": 20,
        "picture_keep": 500,
        "checkpoint": dict(epochs=1.0, keep=1, keep_best=10),
    },
    # The smoke test checks in seconds that everything runs.
    "smoke": {
        "steps": 30,
        "batch_size": 4,
        "model": dict(width=0.125, coarsest=3, finest=3, sparse=False, start_neutral=False),
        "teacher.train_first": True,
        "data": dict(crop=16, generated=dict(count=4, size=32), motion=dict(speed=[0.0, 1.0])),
        "test": dict(pairs=2, size=[16, 24]),
    },
}
# What the `teacher` stage changes at each size. The original trains no teacher, so even `published` has our settings.
TEACHERS: dict[str, dict] = {
    "quick": {"steps": 600, "batch_size": 8, "optimizer.lr": 2e-3},
    "small": {"steps": 4000, "optimizer.lr": 1.5e-3},
    "published": {
        "epochs": 0.0,
        "steps": 200_000,
        "optimizer.lr": 1e-4,
        "schedule": dict(name="cosine", per_epoch=False, warmup_ratio=0.01),
        "eval_epochs": 0.0,
        "eval_every": 5000,
        "test.pairs": 200,
        "picture_every": 5000,
        "checkpoint.epochs": 0.0,
    },
    "smoke": {},
}
STAGES = ("teacher", "image", "image_ss", "flow_only")
DEFAULT_STAGES = {"quick": "flow_only", "small": "image", "published": "image", "smoke": "teacher"}
PRESETS = (*SIZES, *STAGES)


def get_config(preset: str = "") -> ConfigDict:
    size, stage = choose_presets(preset, size=SIZES, stage=STAGES)
    size = size or "quick"
    stage = stage or DEFAULT_STAGES[size]

    config = defaults()
    config.update_from_flattened_dict(flatten(SIZES[size]))
    config.teacher.config = f"flow:{size},teacher"
    if stage == "teacher":
        config.update_from_flattened_dict(flatten(TEACHERS[size]))
        config.loss.name = "supervised"
    else:
        config.loss.name = stage
    return config.lock()
