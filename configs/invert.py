"""Recovering images from a frozen classifier (`invert`), or learning to undo a distortion with it (`reconstruct`).

Presets are a goal, a length, or both: `configs/invert.py:reconstruct,published`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets
from jaxtrain.data.labelled.settings import data_settings


def network(seed: int) -> dict:
    return dict(
        weights="",  # A run folder of `classify`, or its export. Empty: trained first, inside this run's folder,
        config="classify:small",  # by this config
        overrides=dict(),  # with these settings.
        model=dict(name="resnet8"),  # Its backbone.
        seed=seed,  # Of that training.
    )


def defaults() -> ConfigDict:
    config = base_config()
    config.task = "jaxtrain.recipes.invert.task:make_task"
    config.goal = "invert"  # Or reconstruct.
    config.epochs, config.batch_size, config.log_every, config.history = 100.0, 64, 5, True
    config.optimizer.update(name="adam", lr=0.1)
    config.schedule.update(name="constant", warmup_ratio=0.0)
    config.classifier = network(seed=1)  # The network that is optimised against.
    config.judge = network(seed=3)  # Another, which scores the result.
    config.invert = dict(images=64)  # How many are optimised.
    # The distortion's strength, and the correction's size.
    config.reconstruct = dict(distortion=0.3, blocks=4, width=4)
    config.loss = dict(
        weights=dict(
            cross_entropy=1.0,  # Of the classifier's loss,
            statistics=10.0,  # of the distance between feature statistics,
            prior=0.001,  # and of the image prior.
        ),
        features="all",  # none, last, all, untrained, projections, relu_projections or combined.
        by_class=False,  # Match each class's statistics on their own.
        std=False,  # Match standard deviations, rather than variances.
        projections=256,  # Random directions, for the features that use them.
        jitter=0,  # Roll the batch by -jitter to jitter - 1 pixels; the original's option is 2.
    )
    config.data.update(data_settings())
    config.test = dict(batch_size=100)  # In evaluation and prediction.
    return config


def both(**settings: object) -> dict:
    return {f"{name}.{key}": value for name in ("classifier", "judge") for key, value in settings.items()}


GOALS: dict[str, dict] = {
    "invert": {},
    "reconstruct": {
        "goal": "reconstruct",
        "optimizer.lr": 0.01,
        "data.train_transforms": ["resize", "centre_crop", "cache"],
    },
}
LENGTHS: dict[str, dict] = {
    # Ours.
    "small": both(overrides=dict(steps=200))
    | {
        **{"epochs": 0.0, "steps": 150, "schedule.name": "half_cosine", "schedule.warmup_ratio": 0.04},
        **{"optimizer.betas": [0.9, 0.9], "loss.weights.cross_entropy": 10.0, "loss.by_class": True},
    },
    # The original's: 100 epochs for the classifiers and for the goal.
    "published": both(
        model=dict(name="resnet20"),
        overrides=dict(
            epochs=100.0,
            optimizer=dict(name="adam", lr=0.01, weight_decay=0.0),
            schedule=dict(name="constant", warmup_ratio=0.0),
        ),
    ),
    # A check of seconds that everything runs.
    "smoke": both(config="classify:smoke")
    | {
        **{"epochs": 0.0, "steps": 30, "batch_size": 10, "invert.images": 10, "test.batch_size": 10},
        **{"data.size": 12, "data.generated.train": 20, "data.generated.test": 10},
    },
}
# Small classifiers agree with each other only on smooth images, which takes a far stronger prior than the original's.
SMALL = {
    "invert": {"optimizer.lr": 0.4, "loss.weights.prior": 0.3, "loss.jitter": 2},
    "reconstruct": {"optimizer.lr": 0.05, "loss.weights.prior": 0.1},
}
LENGTHS["quick"] = LENGTHS["small"]
PRESETS = (*GOALS, *LENGTHS)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    goal, length = choose_presets(preset, goal=GOALS, length=LENGTHS)
    goal, length = goal or "invert", length or "quick"
    config.update_from_flattened_dict(
        GOALS[goal] | LENGTHS[length] | (SMALL[goal] if length in ("quick", "small") else {})
    )
    return config.lock()
