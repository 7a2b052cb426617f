"""Online video stabilisation with StabNet, which moves a thin-plate spline and looks only at its own past outputs.

Presets are a size and, for the optional first stage, `pretrain`: `configs/stabilise.py:published,pretrain`. With none,
this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config, load_config
from jaxtrain.config import choose_presets, flatten
from jaxtrain.data.motion.settings import motion_settings


def defaults() -> ConfigDict:
    config = base_config()
    config.task = "jaxtrain.recipes.stabilise.task:make_task"
    config.optimizer.update(name="adam", clip=5.0)
    config.model = dict(
        name="resnet50",  # The backbone.
        pretrained="",  # All of the backbone but its first convolution.
        hidden=[2048, 1024, 512],  # Widths of the dense layers after it.
        differences=False,  # Ours: the network sees how the history differs from the shaky frame.
        gain=1.0,  # Ours: of the offsets. A small one makes their first updates gentle.
        start_neutral=True,  # The first offsets are zero.
    )
    config.loss = dict(
        # A term with 0 is left out. `weighting` replaces the other numbers.
        weights=dict(
            image=1.0,
            identity=0.0,
            temporal=1.0,
            surf=1.0,
            distortion=1.0,
            cor=0.0,
            identity_image=0.0,
            identity_param=0.0,
        ),
        encoder=dict(name="resnet50", pretrained="timm/resnet50.a1_in1k"),  # Of `cor`.
    )
    # With weights, this network finds the flow of stable videos that come without it. Otherwise OpenCV's DIS does.
    config.flow = dict(weights="", config="flow:small,teacher")
    config.flow.model = load_config(config.flow.config).model.to_dict()
    config.data.update(
        motion_settings(),
        size=[288, 512],  # What the network sees.
        border=1.0,  # How far the mask of the history strays, as a share of the original's.
        matches=256,  # At most, for each frame.
        steady=False,  # The videos are steady, so they can play on under the shake. Otherwise their frames are stills.
        scale=[1.2, 2.0],  # Of a picture, as a multiple of the frame.
        shake=dict(
            shift=0.03,  # Standard deviations: a share of each side,
            turn=2.0,  # degrees,
            zoom=0.01,  # and shares of the size.
            tilt=0.005,  # Of the perspective.
            strength=[0.2, 1.0],  # Each clip's factor on them all.
            correlation=[0.4, 0.95],  # From one frame to the next.
        ),
    )
    config.data.motion.update(speed=[0.0, 2.0], period=[80.0, 240.0], objects=[0, 2])
    config.test = dict(
        metric="jitter",  # Decides the best checkpoint; or loss.
        strength=1.0,  # Ours: of the offsets in closed loop. Below 1, errors in the history fade instead of adding up.
        samples=64,  # Scored as in training, with the true history.
        clips=24,  # Of synthetic shake. Real videos are scored whole.
        frames=60,  # In each,
        size=[288, 512],  # at this height and width.
    )
    return config


ON_A_CPU = {
    **{"batch_size": 8, "optimizer.lr": 3e-3, "loss.weights.surf": 20.0},
    "model": dict(name="resnet8", hidden=[128], differences=True, gain=0.02),
    "data": dict(size=[24, 40], max_side=320, border=0.2, matches=32, motion=dict(speed=[0.0, 0.15])),
    "test": dict(size=[144, 240], strength=0.8),
}
SIZES: dict[str, dict] = {
    "quick": ON_A_CPU | {"steps": 800, "test.clips": 8, "test.frames": 40},
    "small": ON_A_CPU | {"steps": 6000, "eval_every": 2000},
    "published": {
        **{"epochs": 10_000.0, "batch_size": 20, "eval_epochs": 1.0, "log_every": 50, "picture_every": 50},
        "schedule": dict(name="step", per_epoch=True, gamma=0.7, every=5, warmup_ratio=0.0),
        "picture_keep": 500,
        "checkpoint": dict(every=1000, keep=1, keep_best=10),
        **{"model.pretrained": "timm/resnet50.a1_in1k", "weighting.name": "threshold", "test.metric": "loss"},
    },
    # A check of seconds that everything runs.
    "smoke": {
        **{"steps": 30, "batch_size": 4, "optimizer.lr": 1e-3},
        "model": dict(name="resnet8", hidden=[8], start_neutral=False),
        "data": dict(size=[12, 16], matches=4, generated=dict(count=4, size=64), motion=dict(speed=[0.0, 0.1])),
        "test": dict(samples=4, clips=1, frames=4, size=[64, 96]),
    },
}
# It teaches a network to leave frames as they are, which one that starts neutral does already.
PRETRAIN = {
    "loss.weights": dict(image=0.0, temporal=0.0, surf=0.0, distortion=0.0, identity_image=1.0, identity_param=1.0),
    **{"model.start_neutral": False, "optimizer.clip": 0.0, "test.metric": "loss", "checkpoint.every": 300},
}
PRESETS = (*SIZES, "pretrain")


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    size, pretrain = choose_presets(preset, size=SIZES, stage=["pretrain"])
    config.update_from_flattened_dict(flatten(SIZES[size or "quick"]))
    if pretrain:
        config.update_from_flattened_dict(flatten(PRETRAIN))
        config.update({"epochs": 10.0} if config.epochs else {"steps": max(config.steps // 10, 10)})
    return config.lock()
