"""Recovering images from a frozen classifier (`invert`), or learning to undo a distortion with it (`reconstruct`).

Presets are a goal, a length, or both: `configs/invert.py:reconstruct,published`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets
from jaxtrain.data.labelled.settings import data_settings


def frozen_classifier(seed: int) -> dict:
    return dict(
        weights="",  # A run folder of `classify` or its export; empty trains the network first, in this run's folder.
        config="classify:small",  # The config of the `classify` run that defines and trains this network.
        overrides=dict(),  # Settings that override those of this network's config.
        model=dict(
            name="resnet8",  # This network's backbone, which must match its weights.
        ),
        seed=seed,  # The seed with which this network is trained.
    )


def defaults() -> ConfigDict:
    config = base_config()
    config.update(task="jaxtrain.recipes.invert.task:make_task", epochs=100.0, batch_size=64, log_every=5, history=True)
    config.goal = "invert"  # What is optimised: images (invert), or a network that undoes a distortion (reconstruct).
    config.optimizer.update(name="adam", lr=0.1)
    config.schedule.update(name="constant", warmup_ratio=0.0)
    config.classifier = frozen_classifier(seed=1)  # The frozen network that the images are optimised against.
    config.judge = frozen_classifier(seed=3)  # An independent frozen network, which only scores the result.
    config.invert = dict(
        images=64,  # The number of images that are optimised.
    )
    config.reconstruct = dict(
        distortion=0.3,  # The standard deviation of the distortion's noise image and of its filters' perturbation.
        blocks=4,  # The number of residual blocks in the correcting network.
        width=4,  # The number of hidden channels in each block of the correcting network.
    )
    config.loss = dict(
        weights=dict(
            cross_entropy=1.0,  # The weight of the classifier's cross-entropy.
            statistics=10.0,  # The weight of the distance to the training set's feature statistics.
            prior=0.001,  # The weight of the image prior, which is mostly total variation.
        ),
        # The feature maps whose statistics are matched: none, last, all, untrained, projections, relu_projections or
        # combined.
        features="all",
        by_class=False,  # Whether the statistics are matched for each class separately.
        std=False,  # Whether standard deviations are matched instead of variances.
        projections=256,  # The number of random projections, if `loss.features` uses them.
        jitter=0,  # Each batch is rolled by a random -jitter to jitter - 1 pixels; the original's option uses 2.
    )
    config.data.update(data_settings())
    config.test = dict(
        batch_size=100,  # The batch size in evaluation and prediction.
    )
    return config


def for_both_networks(**settings: object) -> dict:
    """Returns overrides that give the classifier and the judge the same settings."""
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
    # Our short recipe for a CPU.
    "small": {
        **for_both_networks(overrides=dict(steps=200)),
        "epochs": 0.0,
        "steps": 150,
        "schedule.name": "half_cosine",
        "schedule.warmup_ratio": 0.04,
        "optimizer.betas": [0.9, 0.9],
        "loss.weights.cross_entropy": 10.0,
        "loss.by_class": True,
    },
    # The original's recipe: 100 epochs for each classifier, and 100 for the goal.
    "published": for_both_networks(
        model=dict(name="resnet20"),
        overrides=dict(
            epochs=100.0,
            optimizer=dict(name="adam", lr=0.01, weight_decay=0.0),
            schedule=dict(name="constant", warmup_ratio=0.0),
        ),
    ),
    # A smoke test that takes seconds.
    "smoke": {
        **for_both_networks(config="classify:smoke"),
        "epochs": 0.0,
        "steps": 30,
        "batch_size": 10,
        "invert.images": 10,
        "test.batch_size": 10,
        "data.size": 12,
        "data.generated.train": 20,
        "data.generated.test": 10,
    },
}
# Small classifiers agree with each other only on smooth images, which takes a far stronger prior than the original's.
SMALL_BY_GOAL: dict[str, dict] = {
    "invert": {"optimizer.lr": 0.4, "loss.weights.prior": 0.3, "loss.jitter": 2},
    "reconstruct": {"optimizer.lr": 0.05, "loss.weights.prior": 0.1},
}
LENGTHS["quick"] = LENGTHS["small"]
PRESETS = (*GOALS, *LENGTHS)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    goal, length = choose_presets(preset, goal=GOALS, length=LENGTHS)
    goal = goal or "invert"
    length = length or "quick"
    overrides = GOALS[goal] | LENGTHS[length]
    if length in ("quick", "small"):
        overrides |= SMALL_BY_GOAL[goal]
    config.update_from_flattened_dict(overrides)
    return config.lock()
