"""Online video stabilisation with StabNet, which moves a thin-plate spline and looks only at its own past outputs.

A preset names a size. Add `pretrain` for the optional first stage, as in `configs/stabilise.py:published,pretrain`.
Without a preset, this is the quick start.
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
        name="resnet50",  # The backbone's architecture.
        pretrained="",  # A hub name or a file with weights for all of the backbone but its first convolution.
        hidden=[2048, 1024, 512],  # The widths of the dense layers after the backbone.
        differences=False,  # Subtract the shaky frame from each frame of the history. The original does not.
        gain=1.0,  # The multiplier on the predicted offsets. A small one makes the first updates gentle.
        start_neutral=True,  # Initialise the last layer to zero, so that the untrained network moves nothing.
    )
    config.loss = dict(
        # A term whose weight is 0 is not computed. With a `weighting` rule, the rule sets the other terms' weights.
        weights=dict(
            image=1.0,  # The weight of the masked squared error between the output and the stable frame.
            identity=0.0,  # The weight of the L1 penalty on the control points' offsets.
            temporal=1.0,  # The weight of the error between consecutive outputs, along the stable video's flow.
            surf=1.0,  # The weight of the squared distance between matched feature points.
            distortion=1.0,  # The weight of the penalty on grid cells that are no longer square.
            cor=0.0,  # The weight of the error between the feature correlations of the output and the stable frame.
            identity_image=0.0,  # The weight of the squared error between the output and the input, for pretraining.
            identity_param=0.0,  # The weight of the L2 penalty on the control points' offsets, for pretraining.
        ),
        encoder=dict(
            name="resnet50",  # The architecture of the frozen encoder that the `cor` term uses.
            pretrained="timm/resnet50.a1_in1k",  # A hub name or a file with the weights of the `cor` term's encoder.
        ),
    )
    config.flow = dict(
        # A run or export of the `flow` recipe, which estimates the flow of stable videos that come without any. If
        # empty, OpenCV's DIS estimates it.
        weights="",
        config="flow:small,teacher",  # The config that trains the flow network.
    )
    config.flow.model = flow_architecture(config.flow.config)
    config.data.update(
        motion_settings(),
        size=[288, 512],  # The height and width of the network's input.
        border=1.0,  # The size of the random black margin on the training history, relative to the original's.
        matches=256,  # The maximum number of matched points per frame.
        # Whether the training videos are steady, so that they can play under the synthetic shake. Otherwise each
        # frame is used as a photograph.
        steady=False,
        scale=[1.2, 2.0],  # The range of sizes that a source picture is scaled to, as multiples of the frame's size.
        shake=dict(
            shift=0.03,  # The standard deviation of the shake's translation, as a fraction of each side.
            turn=2.0,  # The standard deviation of the shake's rotation, in degrees.
            zoom=0.01,  # The standard deviation of the shake's zoom, as a fraction of the size.
            tilt=0.005,  # The standard deviation of the shake's perspective distortion, as a fraction of the size.
            strength=[0.2, 1.0],  # The range of each clip's multiplier on all of the shake's standard deviations.
            correlation=[0.4, 0.95],  # The range of the shake's autocorrelation between consecutive frames.
        ),
    )
    config.data.motion.update(
        speed=[0.0, 2.0],  # The range of peak speeds of the steady camera and of each object, in pixels per frame.
        period=[80.0, 240.0],  # The range of periods, in frames, of the steady camera's and the objects' paths.
        objects=[0, 2],  # The range of the number of cut-out objects that move in front of the background.
    )
    config.test = dict(
        metric="jitter",  # The score that ranks checkpoints: jitter or loss.
        # The multiplier on the offsets at inference. Below 1, errors in the history fade instead of accumulating.
        strength=1.0,
        samples=64,  # How many held-out samples the loss is computed on, with the true history as in training.
        clips=24,  # How many held-out clips with synthetic shake are scored. Real videos are scored whole instead.
        frames=60,  # The number of frames in each synthetic held-out clip.
        size=[288, 512],  # The height and width of the synthetic held-out clips.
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
    "batch_size": 8,
    "model": dict(name="resnet8", hidden=[128], differences=True, gain=0.02),
    "loss.weights.surf": 20.0,
    "optimizer.lr": 3e-3,
    "data": dict(size=[24, 40], max_side=320, border=0.2, matches=32, motion=dict(speed=[0.0, 0.15])),
    "test": dict(size=[144, 240], strength=0.8),
}
SIZES: dict[str, dict] = {
    "quick": {**ON_A_CPU, "steps": 800, "test.clips": 8, "test.frames": 40},
    "small": {**ON_A_CPU, "steps": 6000, "eval_every": 2000},
    "published": {
        "epochs": 10_000.0,
        "batch_size": 20,
        "model.pretrained": "timm/resnet50.a1_in1k",
        "weighting.name": "threshold",
        "schedule": dict(name="step", per_epoch=True, gamma=0.7, every=5, warmup_ratio=0.0),
        "eval_epochs": 1.0,
        "test.metric": "loss",
        "log_every": 50,
        "picture_every": 50,
        "picture_keep": 500,
        "checkpoint": dict(every=1000, keep=1, keep_best=10),
    },
    # The smoke test checks in seconds that everything runs.
    "smoke": {
        "steps": 30,
        "batch_size": 4,
        "model": dict(name="resnet8", hidden=[8], start_neutral=False),
        "optimizer.lr": 1e-3,
        "data": dict(size=[12, 16], matches=4, generated=dict(count=4, size=64), motion=dict(speed=[0.0, 0.1])),
        "test": dict(samples=4, clips=1, frames=4, size=[64, 96]),
    },
}
# Pretraining teaches the network to leave frames unchanged, which `model.start_neutral` gives without any training.
PRETRAIN = {
    "model.start_neutral": False,
    "loss.weights": dict(image=0.0, temporal=0.0, surf=0.0, distortion=0.0, identity_image=1.0, identity_param=1.0),
    "optimizer.clip": 0.0,
    "test.metric": "loss",
    "checkpoint.every": 300,
}
PRESETS = (*SIZES, "pretrain")


def get_config(preset: str = "") -> ConfigDict:
    size, stage = choose_presets(preset, size=SIZES, stage=["pretrain"])
    config = defaults()
    config.update_from_flattened_dict(flatten(SIZES[size or "quick"]))
    if stage == "pretrain":
        config.update_from_flattened_dict(flatten(PRETRAIN))
        if config.epochs:
            config.epochs = 10.0
        else:
            config.steps = max(config.steps // 10, 10)
    return config.lock()
