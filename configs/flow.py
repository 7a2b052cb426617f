"""Optical flow that blur does not disturb: LiteFlowNet as a supervised teacher, and then as its student.

Presets are a size and a stage: `configs/flow.py:small,teacher`, and then `small,image` or another of the student's
losses. With none, this is the quick start, which trains both.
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
        width=1.0,  # The share of LiteFlowNet's channels.
        coarsest=6,  # Level l has 1 / 2^(l - 1) of the frame's size.
        finest=2,  # The last level that is computed.
        normalised=False,  # Ours: correlate features that are centred and of one length.
        sparse=True,  # Levels 2 and 3 compare every second position.
        start_neutral=True,  # The first flow is zero.
    )
    config.teacher = dict(
        weights="",  # A run of the `teacher` stage, its export, or LiteFlowNet's weights. The student starts from them.
        config="",  # What makes them,
        train_first=False,  # and whether this run does so, in a folder inside its own.
    )
    config.loss = dict(
        name="image",  # image, image_ss or flow_only; `supervised` trains the teacher.
        masked_target=False,  # PVDNet's form of the photometric term.
    )
    config.data.update(blur_settings(), gap=1)  # How many frames apart the two are.
    config.test = dict(pairs=200, size=[256, 256])  # For paired videos, 0 takes all; they are cropped to `data.crop`.
    return config


ON_A_CPU = {
    **{"model.normalised": True, "model.sparse": False, "optimizer.clip": 30.0, "optimizer.lr": 2e-4},
    **{"batch_size": 4, "data.crop": 64, "test.size": [128, 128]},
}
SIZES: dict[str, dict] = {
    "quick": ON_A_CPU
    | {"model": dict(width=0.375, coarsest=3, finest=3), "steps": 150, "teacher.train_first": True, "test.pairs": 50},
    "small": ON_A_CPU | {"model": dict(width=0.25, coarsest=4), "steps": 1000, "optimizer.lr": 4e-4},
    "published": {
        **{"epochs": 10_000.0, "batch_size": 10, "optimizer.lr": 1e-5, "eval_epochs": 1.0, "picture_every": 20},
        "schedule": dict(name="step", per_epoch=True, gamma=0.8, every=10, warmup_ratio=0.0),
        "checkpoint": dict(epochs=1.0, keep=1, keep_best=10),
        **{"data.gap": 3, "test.pairs": 0, "picture_keep": 500},
    },
    # A check of seconds that everything runs.
    "smoke": {
        **{"steps": 30, "batch_size": 4, "teacher.train_first": True, "test.pairs": 2, "test.size": [16, 24]},
        "model": dict(width=0.125, coarsest=3, finest=3, sparse=False, start_neutral=False),
        **{"data.crop": 16, "data.generated": dict(count=4, size=32), "data.motion.speed": [0.0, 1.0]},
    },
}
# What the teacher's stage changes. The original trains none, so the one of the published size is ours too.
TEACHERS: dict[str, dict] = {
    "quick": {"steps": 600, "batch_size": 8, "optimizer.lr": 2e-3},
    "small": {"steps": 4000, "optimizer.lr": 1.5e-3},
    "published": {
        **{"epochs": 0.0, "steps": 200_000, "eval_epochs": 0.0, "eval_every": 5000, "picture_every": 5000},
        **{"optimizer.lr": 1e-4, "checkpoint.epochs": 0.0, "test.pairs": 200},
        "schedule": dict(name="cosine", per_epoch=False, warmup_ratio=0.01),
    },
    "smoke": {},
}
STAGES = ("teacher", "image", "image_ss", "flow_only")
PRESETS = (*SIZES, *STAGES)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    size, stage = choose_presets(preset, size=SIZES, stage=STAGES)
    size = size or "quick"
    stage = stage or {"quick": "flow_only", "smoke": "teacher"}.get(size, "image")
    config.update_from_flattened_dict(flatten(SIZES[size]) | flatten(TEACHERS[size] if stage == "teacher" else {}))
    config.teacher.config = f"flow:{size},teacher"
    config.loss.name = "supervised" if stage == "teacher" else stage
    return config.lock()
