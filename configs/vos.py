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
        no_decay=dict(match=["*relative_emb_v*", "*conv_out*", "*relative_position_bias_table"], weight_decay=0.0),
    )
    config.model = dict(
        family="aot",  # aot or deaot.
        encoder="mobilenetv2",  # The backbone.
        pretrained="",  # The encoder's ImageNet weights: a hub name or a file.
        wired=False,  # DeAOT only: start from weights that already pass labels on. Short runs need it.
        blocks=1,  # Of propagation.
        width=256,  # Their channels.
        heads=8,  # DeAOT always has one.
        max_objects=10,  # In one pass. More are tracked in groups.
        aligned=True,  # Sides of 16k + 1 with aligned corners, rather than 16k.
        frozen_bn=True,  # Otherwise BatchNorm learns, with statistics over all devices.
        fused_attention=False,  # AOT only: cuDNN's kernel, in bf16 or fp16 on GPUs since Ampere.
        rematerialise=False,  # Compute each frame again in the backward pass: far less memory, and more time.
        dropout=dict(
            path=0.1,  # The chance that a residual path is dropped.
            path_rises=False,  # From 0 in the first block to `path` in the last.
            path_on_memory=False,  # Drop the path that reads the memories too, instead of its single values.
            channel=0.1,  # DeAOT only.
            input=0.0,  # Of the blocks' input.
            identity=0.0,  # Of the labels' embedding.
            long=0.0,  # Of the long-term attention's weights.
            short=0.0,  # Of the short-term attention's.
        ),
    )
    config.train = dict(
        memory_gap=NEVER,  # Frames between two that join the long-term memory.
        seq_start_ratio=0.5,  # After this share of the steps, the memory holds predicted labels instead of true ones.
        use_prev_prob=False,  # Predicted probabilities, rather than their argmax.
    )
    config.loss = dict(
        aux_weight=1.0,  # Of the reference frame's loss, which fades out
        aux_ratio=1.0,  # over this share of the steps.
        hard_pixels=0.15,  # The share of pixels in the cross-entropy, reached
        hard_ramp=0.5,  # after this share of the steps.
    )
    config.data.update(
        sets=[],  # Of davis, youtube and static, those to train on; empty: the videos that `root` holds.
        train_split="train",  # What is trained on.
        val_share=0.15,  # The share of the videos that is held out if `root` has no splits and at least three.
        test_set="",  # davis or youtube, where `root` holds both; empty: the first.
        davis=dict(year=2017, resolution="480p"),  # Which of its lists and folders are read.
        youtube=dict(year=2019, max_gap=3, all_frames=False),  # `all_frames` also tracks between the listed frames.
        masks=dict(
            white="auto",  # Whether 255 is an `object` or `void`; `auto`: an object if a mask has no other.
            threshold=0,  # If set, a mask is one object: the pixels at least this bright.
        ),
        clip_length=5,  # Frames in a training clip.
        enable_prev_frame=False,  # Put a second reference frame before the clip.
        max_gap=12,  # Between two frames of a clip.
        short_edge=480,  # Frames are scaled to this, times a factor within `scale`, and then cropped.
        scale=[0.7, 1.3],  # The lowest factor and the highest.
        crop=465,  # The side of a training clip.
        min_object_pixels=100,  # Smaller objects of a clip's first frame become background.
        augmentation="v1",  # v2 adds colour jitter, greyscale and blur.
        merge=0.3,  # The chance of pasting in another clip's objects,
        merge_clips=1,  # taken this many times.
        merge_same_video=0.0,  # The chance that it is a clip of the same video, which makes look-alikes.
        repeats=5,  # Clips per video and epoch, except in YouTube-VOS.
        threads=8,
        cached_frames=0,  # The most decoded frames and masks that are kept in memory.
        cached_gb=0.75,  # The most memory that the kept frames of one data set take.
        generated=dict(size=[96, 128], frames=16, objects=[2, 4], test=32),  # Used while `root` is empty.
    )
    config.test = dict(
        scales=[1.0],  # The predictions at these scales are averaged,
        flip=False,  # and those of the mirrored frames.
        min_size=0,  # A shorter short edge is enlarged to this,
        max_size=1040,  # and then a longer long edge is shrunk to this; 0: never.
        memory_gap=NEVER,  # As in `train`.
        memory_frames=-1,  # The most in the long-term memory; 0: no limit; -1: 16, but no limit on data sets.
        short_term_skip=1,  # The short-term memory is this many frames back.
        use_prev_prob=False,  # As in `train`.
    )
    return config


def encoder(name: str, pretrained: str, frozen: list[str], min_lr: float = 1e-5) -> dict:
    patterns = [f"encoder.{layers}.*" for layers in frozen]
    return {
        "model.encoder": name,
        "model.pretrained": pretrained,
        "optimizer.frozen": patterns,
        "schedule.min_lr": min_lr,
    }


def propagation(family: str, blocks: int, long_term: bool = False) -> dict:
    gaps = {"train.memory_gap": 2, "test.memory_gap": 5} if long_term else {}
    return {
        "model.family": family,
        "model.blocks": blocks,
        "data.augmentation": "v1" if family == "aot" else "v2",
    } | gaps


STEM = ["conv1", "bn1", "layer1"]
MOBILENET = encoder("mobilenetv2", "timm/mobilenetv2_100.ra_in1k", ["features.[0-3]"], min_lr=2e-5)
RESNET18 = encoder("resnet18", "timm/resnet18.a1_in1k", STEM)
RESNET50 = encoder("resnet50", "timm/resnet50.a1_in1k", STEM)
RESNET101 = encoder("resnet101", "timm/resnet101.a1_in1k", STEM)
RESNEST101 = encoder("resnest101", "timm/resnest101e.in1k", STEM)
SWIN = encoder("swin_base", "timm/swin_base_patch4_window7_224.ms_in22k_ft_in1k", ["patch_embed", "layers.0.blocks"])
SWIN |= {"model.aligned": False, "data.crop": 464}
AOT_L, DEAOT_L = propagation("aot", 3, long_term=True), propagation("deaot", 3, long_term=True)

MODELS = {
    "aott": MOBILENET | propagation("aot", 1),
    "aots": MOBILENET | propagation("aot", 2),
    "aotb": MOBILENET | propagation("aot", 3),
    "aotl": MOBILENET | AOT_L,
    "r50_aotl": RESNET50 | AOT_L,
    "r101_aotl": RESNET101 | AOT_L,
    "rs101_aotl": RESNEST101 | AOT_L,
    "swinb_aotl": SWIN | AOT_L,
    "deaott": MOBILENET | propagation("deaot", 1),
    "deaots": MOBILENET | propagation("deaot", 2),
    "deaotb": MOBILENET | propagation("deaot", 3),
    "deaotl": MOBILENET | DEAOT_L,
    "r50_deaotl": RESNET50 | DEAOT_L,
    "swinb_deaotl": SWIN | DEAOT_L,
    "r18_deaott": RESNET18 | propagation("deaot", 1),  # Ours.
}

STAGES: dict[str, dict] = {
    "pre": {
        "data.sets": ["static"],
        "data.merge": 1.0,
        "optimizer.lr": 4e-4,
        "optimizer.weight_decay": 0.03,
        "schedule.min_lr": 2e-5,
        "train.seq_start_ratio": 1.0,
        "loss.aux_ratio": 0.1,
    },
    "ytb": {"data.sets": ["youtube"]},
    "pre_ytb": {"data.sets": ["youtube"]},
    "pre_dav": {"data.sets": ["davis"], "steps": 50_000},
    "pre_ytb_dav": {"data.sets": ["davis", "youtube"]},
    # Ours: a few videos, on a CPU or a small GPU.
    "small": {
        "steps": 1700,
        "batch_size": 2,
        "picture_every": 500,
        "checkpoint.every": 250,
        "checkpoint.keep": 2,
        "optimizer.lr": 3e-4,
        "optimizer.betas": [0.9, 0.98],
        "schedule.min_lr": 1e-6,
        "model.dropout.path": 0.0,
        "model.dropout.channel": 0.0,
        "data.clip_length": 4,
        "data.max_gap": 10,
        "data.short_edge": 256,
        "data.scale": [0.7, 1.5],
        "data.crop": 161,
        "data.merge": 0.5,
        "data.merge_clips": 2,
        "data.merge_same_video": 0.4,
        "data.threads": 2,
        "data.cached_frames": 1000,
        "test.min_size": 480,
    },
}
# A wired network's predictions are of use from the first step, and learning from them is what stops masks drifting.
SMALL_DEAOT = {"model.wired": True, "train.seq_start_ratio": 0.0}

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
# A check of seconds that everything runs.
TINY = QUICK_START | {
    "steps": 30,
    "batch_size": 4,
    "model.width": 32,
    "train.seq_start_ratio": 1.0,
    "loss.hard_pixels": 1.0,
    "data.clip_length": 2,
    "data.short_edge": 33,
    "data.crop": 33,
    "data.min_object_pixels": 4,
    "data.generated.size": [33, 49],
    "data.generated.frames": 4,
    "data.generated.test": 1,
}
WHOLE = {"quick": QUICK_START, "smoke": TINY}  # With a model of their own.
PRESETS = (*MODELS, *STAGES, *WHOLE)


def get_config(preset: str = "") -> ConfigDict:
    config = published()
    model, stage = choose_presets(preset, model=[*MODELS, *WHOLE], stage=[*STAGES, *WHOLE])
    if stage in WHOLE or not (model or stage):
        config.update_from_flattened_dict(WHOLE[stage or "quick"])
        return config.lock()
    model = model or ("r18_deaott" if stage == "small" else "aott")
    config.update_from_flattened_dict(MODELS[model] | STAGES.get(stage, {}))
    if stage == "small":
        config.update_from_flattened_dict(SMALL_DEAOT if config.model.family == "deaot" else {})
        config.data.crop -= not config.model.aligned
    config.follows = f"configs/vos.py:{model},pre" if stage.startswith("pre_") else ""
    return config.lock()
