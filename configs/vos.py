"""Video object segmentation with AOT and DeAOT.

Presets are a model, a stage, or both: `configs/vos.py:r50_deaotl,pre_dav`. With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets

NEVER = 9999


def published() -> ConfigDict:
    """The original's defaults, with AOT-T."""
    config = base_config()
    config.task = "jaxtrain.recipes.vos.task:make_task"
    config.steps, config.batch_size = 100_000, 16
    config.picture_every = 1000
    config.checkpoint.update(every=5000, keep=8)
    config.ema.ratio = 0.1
    config.schedule.update(name="poly", min_lr=2e-5)
    config.optimizer.update(lr=2e-4, weight_decay=0.07, clip=5.0)
    config.optimizer.groups = dict(
        encoder=dict(match=["encoder.*"], lr_scale=0.1),
        no_decay=dict(match=["*relative_emb_v*", "*conv_out*"], weight_decay=0.0),
    )
    config.model = dict(
        family="aot",
        encoder="mobilenetv2",
        pretrained="",  # The encoder's ImageNet weights: a hub name or a file.
        blocks=1,
        width=256,
        heads=8,  # DeAOT always has one.
        max_objects=10,  # In one pass. More are tracked in groups.
        aligned=True,  # Sides of 16k + 1 with aligned corners, rather than 16k.
        drop_path=0.1,
        channel_drop=0.1,  # DeAOT only.
    )
    config.train = dict(
        memory_gap=NEVER,  # Frames between two that join the long-term memory.
        seq_start_ratio=0.5,  # After this share of the steps, the memory holds predicted labels instead of true ones.
    )
    config.loss = dict(
        aux_weight=1.0,  # Of the reference frame's loss, which fades out
        aux_ratio=1.0,  # over this share of the steps.
        hard_pixels=0.15,  # The share of pixels in the cross-entropy, reached
        hard_ramp=0.5,  # after this share of the steps.
    )
    config.data.update(
        train_split="train",
        split="val",  # What is evaluated, predicted and scored.
        clip_length=5,
        max_gap=12,  # Between two frames of a clip.
        short_edge=480,  # Frames are scaled to this, times a factor within `scale`, and then cropped.
        scale=[0.7, 1.3],
        crop=465,
        min_object_pixels=100,  # Smaller objects of a clip's first frame become background.
        augmentation="v1",  # v2 adds colour jitter, greyscale and blur.
        merge=0.3,  # The chance of pasting in another clip's objects,
        merge_clips=1,  # taken this many times.
        merge_same_video=0.0,  # The chance that it is a clip of the same video, which makes look-alikes.
        repeats=5,  # Clips per video and epoch.
        threads=8,
        cached_frames=0,  # Decoded frames kept in memory.
        scenes=dict(size=[96, 128], frames=16, objects=[2, 4], held_out=32),  # Used while `root` is empty.
    )
    config.test = dict(
        scales=[1.0],
        flip=False,
        max_size=1040,  # Longer edges are shrunk to this; 0: never.
        memory_gap=NEVER,
        memory_frames=0,  # The most frames in the long-term memory; 0: no limit.
        short_term_skip=1,
    )
    return config


MOBILENET_FROZEN = [f"encoder.features.{block}.*" for block in range(4)]
RESNET_FROZEN = ["encoder.conv1.*", "encoder.bn1.*", "encoder.layer1.*"]
# Name prefix -> the encoder, its ImageNet weights, its frozen layers, the smallest rate, and the sizes it comes in.
ENCODERS = {
    "": (
        "mobilenetv2",
        "timm/mobilenetv2_100.ra_in1k",
        MOBILENET_FROZEN,
        2e-5,
        "aott aots aotb aotl deaott deaots deaotb deaotl",
    ),
    "r18_": ("resnet18", "timm/resnet18.a1_in1k", RESNET_FROZEN, 1e-5, "deaott"),
    "r50_": ("resnet50", "timm/resnet50.a1_in1k", RESNET_FROZEN, 1e-5, "aotl deaotl"),
}
BLOCKS = {"t": 1, "s": 2, "b": 3, "l": 3}
MODELS = {
    prefix + name: {
        "model.family": name[:-1],
        "model.blocks": BLOCKS[name[-1]],
        "model.encoder": encoder,
        "model.pretrained": pretrained,
        "optimizer.frozen": frozen,
        "schedule.min_lr": min_lr,
        "data.augmentation": "v2" if name.startswith("deaot") else "v1",
        "train.memory_gap": 2 if name.endswith("l") else NEVER,
        "test.memory_gap": 5 if name.endswith("l") else NEVER,
    }
    for prefix, (encoder, pretrained, frozen, min_lr, names) in ENCODERS.items()
    for name in names.split()
}

STAGES: dict[str, dict] = {
    "pre_dav": {"steps": 50_000},
    # Ours: a few videos, on a CPU or a small GPU.
    "small": {
        "steps": 1500,
        "batch_size": 2,
        "optimizer.lr": 4e-4,
        "data.clip_length": 3,
        "data.crop": 225,
        "data.short_edge": 320,
        "data.merge": 0.7,
        "data.threads": 2,
        "data.cached_frames": 1000,
        "checkpoint.every": 250,
        "checkpoint.keep": 2,
        "picture_every": 500,
    },
}

# Ours: DeAOT-T at a quarter of its width, on generated scenes.
QUICK_START = {
    "steps": 500,
    "batch_size": 8,
    "eval_every": 250,
    "picture_every": 250,
    "checkpoint.every": 100,
    "checkpoint.keep": 2,
    "optimizer.lr": 2e-3,
    "optimizer.betas": [0.9, 0.95],
    "optimizer.groups.encoder.lr_scale": 1.0,
    "model.family": "deaot",
    "model.encoder": "resnet8",
    "model.width": 64,
    "model.max_objects": 4,
    "data.clip_length": 3,
    "data.max_gap": 2,
    "data.short_edge": 96,
    "data.scale": [1.0, 1.0],
    "data.crop": 81,
    "data.min_object_pixels": 20,
    "data.merge": 0.0,
    "data.repeats": 1,
    "data.threads": 2,
}


def get_config(preset: str = "") -> ConfigDict:
    config = published()
    if not preset:
        config.update_from_flattened_dict(QUICK_START)
        return config.lock()
    model, stage = choose_presets(preset, model=MODELS, stage=STAGES)
    model = model or ("r18_deaott" if stage == "small" else "aott")
    config.update_from_flattened_dict(MODELS[model] | STAGES.get(stage, {}))
    return config.lock()
