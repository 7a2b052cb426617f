"""Video object segmentation with SAM 2.1, AOT and DeAOT.

Presets are a model, a stage, or both: `vos:sam2_tiny,finetune` or `vos:r50_deaotl,pre_dav`. With none, this is the
quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import UsageError, base_config
from jaxtrain.config import choose_presets

NEVER = 9999


def common() -> ConfigDict:
    """Returns the settings that every model family has."""
    config = base_config()
    config.task = "jaxtrain.recipes.vos.task:make_task"
    config.data.update(
        sets=[],  # The data sets to train on, among davis, youtube and static. Empty takes the videos in `root`.
        videos="",  # A `file.py:function` from these settings and a split to its videos, in place of those in `root`.
        train_split="train",  # The split to train on.
        val_share=0.15,  # The share of the videos that is held out if `root` has no splits and at least three videos.
        test_set="",  # The data set to evaluate if `root` holds several: davis or youtube. Empty takes the first.
        davis=dict(
            year=2017,  # The release of DAVIS whose lists are read. 2016 merges all objects into one.
            resolution="480p",  # The folder of DAVIS's frames: 480p or Full-Resolution.
        ),
        youtube=dict(
            year=2019,  # The release of YouTube-VOS to read.
            all_frames=False,  # Whether YouTube-VOS is also tracked through the frames between the listed ones.
        ),
        masks=dict(
            white="auto",  # What 255 means in a mask: `object`, `void`, or `auto` for an object if there is no other.
            threshold=0,  # If above 0, a mask is one object: the pixels that are at least this bright.
        ),
        threads=8,
        cached_frames=0,  # The most decoded frames and masks that are kept in memory.
        cached_gb=0.75,  # The most memory that the kept frames of one data set take.
        generated=dict(
            size=[96, 128],  # The height and width of the generated scenes, which are used while `root` is empty.
            frames=16,  # The length of a generated scene.
            objects=[2, 4],  # The fewest and the most objects in a generated scene.
            test=32,  # The number of generated scenes to evaluate on.
        ),
    )
    config.label = dict(  # How `--mode=label` turns footage into training data.
        every=1,  # Every n-th frame is tracked and kept, and so is each frame with a prompt.
        objects=5,  # The most objects that are found in the first frame of a video without prompts.
        extra_objects=0,  # The most objects that are found beside the user's, in a video with prompts.
        area=[0.002, 0.3],  # The smallest and the largest share of the frame that a found object may cover.
        confidence=0.7,  # A pixel whose label has a lower probability than this is doubtful, and becomes void.
        max_doubt=0.3,  # A found object is dropped if more than this share of its pixels in the video is doubtful.
    )
    config.predict = dict(
        formats=["masks", "overlay"],  # What `predict --input` writes, among masks, overlay, coco and cutouts.
        backward=True,  # Whether `predict --input` also tracks each object backwards from its first prompt.
    )
    return config


def published() -> ConfigDict:
    """Returns the defaults of AOT's original, with AOT-T."""
    config = common()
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
        family="aot",  # The model family: aot, deaot or a `file.py:function`. SAM 2.1 has presets of its own.
        encoder="mobilenetv2",  # The backbone that encodes each frame, or a `file.py:function` that builds one.
        block="",  # A `file.py:function` that builds each propagation block. Empty takes the family's.
        pretrained="",  # The encoder's ImageNet weights, as a hub name or a file. Empty starts from random ones.
        wired=False,  # Whether DeAOT starts from weights that already propagate labels, which short runs need.
        matching=False,  # Whether labels also take a direct path, which starts as nearest-neighbour matching.
        blocks=1,  # The number of propagation blocks.
        width=256,  # The channels of the propagation blocks.
        heads=8,  # The attention heads of AOT. DeAOT always has one.
        max_objects=10,  # The objects that one pass tracks. More are tracked in groups of this size.
        aligned=True,  # Whether input sides are 16k + 1 and resizing aligns the corners. Otherwise they are 16k.
        frozen_bn=True,  # Whether BatchNorm is frozen. Otherwise it learns, with statistics over all devices.
        fused_attention=False,  # Whether AOT uses cuDNN's attention, which needs 16 bits and an Ampere GPU or later.
        rematerialise=False,  # Whether the backward pass computes each frame again (gradient checkpointing).
        dropout=dict(  # The dropout rates of the propagation blocks.
            path=0.1,  # The chance that a residual path is dropped (stochastic depth).
            path_rises=False,  # Whether that chance rises from 0 in the first block to `path` in the last.
            path_on_memory=False,  # Whether the path that reads the memories is dropped whole, and not value by value.
            channel=0.1,  # The channel dropout in DeAOT's attention outputs.
            input=0.0,  # The dropout of the blocks' input.
            identity=0.0,  # The dropout of the identity embedding.
            long=0.0,  # The dropout of the long-term attention's weights.
            short=0.0,  # The dropout of the short-term attention's weights.
        ),
    )
    config.train = dict(
        memory_gap=NEVER,  # In training, every n-th frame joins the long-term memory. 9999 means none.
        seq_start_ratio=0.5,  # After this share of the steps, the memory holds predicted labels instead of true ones.
        use_prev_prob=False,  # Whether training remembers predicted probabilities, and not their argmax.
    )
    config.loss = dict(
        aux_weight=1.0,  # The initial weight of the loss on the reference frame.
        aux_ratio=1.0,  # The share of the steps over which the reference frame's loss fades to zero.
        hard_pixels=0.15,  # The final share of the hardest pixels that the bootstrapped cross-entropy keeps.
        hard_ramp=0.5,  # The share of the steps over which that share of pixels falls from 1 to `hard_pixels`.
    )
    config.data.youtube.max_gap = 3  # The largest gap between two frames of a clip from YouTube-VOS.
    config.data.update(
        clip_length=5,  # The number of frames in a training clip.
        enable_prev_frame=False,  # Whether a second reference frame is put before the clip.
        max_gap=12,  # The largest gap between two frames of a clip, in labelled frames.
        short_edge=480,  # Frames are resized to this short edge times a factor from `scale`, and then cropped.
        scale=[0.7, 1.3],  # The lowest and the highest factor of random rescaling.
        crop=465,  # The side of a training clip, in pixels.
        zoom=1.0,  # The largest factor by which a clip zooms in or out between its first and its last frame.
        drift=0.0,  # The largest shift between the first and the last frame of a clip, as a share of `crop`.
        min_object_pixels=100,  # Objects of up to this area in a clip's first frame become background.
        augmentation="v1",  # The augmentation: v1, or v2, which adds colour jitter, greyscale and blur.
        merge=0.3,  # The chance that another clip's objects are pasted over a clip.
        merge_clips=1,  # How many times the chance of `merge` is taken for each clip.
        merge_same_video=0.0,  # The chance that a pasted clip is from the same video, which makes look-alikes.
        repeats=5,  # The clips that an epoch takes from each video. YouTube-VOS gives one.
    )
    config.test = dict(
        scales=[1.0],  # The scales whose predictions are averaged (test-time augmentation).
        flip=False,  # Whether the predictions on mirrored frames are averaged in too.
        min_size=0,  # Frames with a shorter short edge are enlarged to this.
        max_size=1040,  # Frames with a longer long edge are shrunk to this. 0 sets no limit.
        max_zoom=1.0,  # Above 1, the network sees a window that follows the objects, enlarged by up to this factor.
        background_bias=0.0,  # This is added to the background's logit, which keeps false positives from spreading.
        memory_gap=NEVER,  # At inference, every n-th frame joins the long-term memory. 9999 means none.
        memory_frames=-1,  # The long-term memory's most frames. 0 sets no limit; -1 is 16, or none on data sets.
        short_term_skip=1,  # The short-term memory holds the frame that lies this many frames back.
        use_prev_prob=False,  # Whether inference remembers predicted probabilities, and not their argmax.
    )
    config.prompter = dict(
        config="vos:sam2_tiny",  # The model that turns a box or clicks into the mask that AOT and DeAOT need.
        weights="",  # The weights of that model. Empty takes its published ones.
    )
    return config


def sam2() -> ConfigDict:
    """Returns SAM 2.1 tiny, with the settings of its authors' fine-tuning on MOSE."""
    config = common()
    config.epochs, config.batch_size = 40.0, 8
    config.picture_every = 1000
    config.schedule.update(name="half_cosine", warmup_ratio=0.0, final_ratio=0.1)
    config.optimizer.update(lr=5e-6, weight_decay=0.1, decay_vectors=True, clip=0.1)
    config.model = dict(
        family="sam2",  # The model family. AOT and DeAOT have presets of their own.
        size="tiny",  # The size of the encoder: tiny, small, base_plus or large.
        pretrained="",  # The weights of the whole model: a file, or a hub name with an optional @revision.
        image_size=1024,  # Frames are squeezed to a square of this side, a multiple of 32. Smaller is faster.
        rematerialise=True,  # Whether the backward pass computes each frame again (gradient checkpointing).
        fused_attention=False,  # Whether to use cuDNN's attention, which needs 16 bits and an Ampere GPU or later.
        dropout=0.1,  # The dropout in the memory attention.
        drop_path=0.1,  # The stochastic depth of the encoder's last block. It rises from 0 in the first.
    )
    config.train = dict(
        second_start_chance=0.5,  # The chance that one more frame, besides the first, is prompted before tracking.
        mask_chance=0.5,  # The chance that those frames get their true masks, and not a box or a click.
        box_chance=0.5,  # The chance of a box, and not a click, where no masks are given.
        later_correction_chance=0.5,  # The chance that a later frame is corrected too, if only the first is prompted.
        corrections=7,  # The correcting clicks on each corrected frame.
        truth_click_chance=0.1,  # The chance that a correcting click goes anywhere on the object, and not on an error.
    )
    config.loss = dict(
        weights=dict(
            focal=20.0,  # The weight of the masks' focal loss.
            dice=1.0,  # The weight of the masks' dice loss.
            iou=1.0,  # The weight of the error of the predicted IoU.
            presence=1.0,  # The weight of the cross-entropy of the object score.
        )
    )
    config.data.update(
        clip_length=8,  # The number of frames in a training clip.
        max_gap=1,  # The largest gap between two frames of a clip, in labelled frames.
        max_objects=3,  # The most objects in a training clip. Each costs the same, whether it is there or not.
        repeats=2,  # The clips that an epoch takes from each video.
    )
    config.augment = dict(
        reverse=0.0,  # The chance that a clip runs backwards.
        flip=0.5,  # The chance that a clip is mirrored.
        rotation=25.0,  # The largest rotation of a clip, in degrees.
        shear=20.0,  # The largest horizontal shear of a clip, in degrees.
        zoom=[1.0, 1.0],  # The lowest and the highest factor by which a clip is zoomed.
        clip_jitter=[0.1, 0.03, 0.03],  # The largest change of a whole clip's brightness, contrast and saturation.
        greyscale=0.05,  # The chance that a clip loses its colour.
        frame_jitter=[0.1, 0.05, 0.05],  # The largest change of each frame's brightness, contrast and saturation.
        merge=0.0,  # The chance that another clip's objects are pasted over a clip.
    )
    config.test = dict(
        extras=True,  # Whether the original's interactive refinements and hole filling apply, outside data sets.
        max_prompted_frames=4,  # The most prompted frames that an object remembers: its first, and the latest.
        object_batch=0,  # The objects that are tracked in one batch. 0 takes 1 on a CPU and 8 on an accelerator.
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
DINOV2 = encoder("dinov2_small8", "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056", ["vit"])
# At inference the memory holds hard labels, because probabilities blur a little more with each frame.
MATCHING = {"model.matching": True, "model.aligned": False, "train.use_prev_prob": True}
DINOV2 |= MATCHING | {"model.width": 128, "data.crop": 464, "optimizer.groups.encoder.match": ["encoder.vit.*"]}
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
    "dinov2_deaott": DINOV2 | propagation("deaot", 1),  # Ours.
    "dinov2_deaotl": DINOV2 | propagation("deaot", 1, long_term=True),  # Ours.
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
        "eval_every": 425,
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
# The direct path tracks before it is trained, so it needs few steps, and no loss on the reference frame.
SMALL_MATCHING = {
    "picture_every": 0,
    "steps": 800,
    "eval_every": 200,
    "optimizer.lr": 1e-3,
    "optimizer.groups.encoder.lr_scale": 0.01,
    "optimizer.weight_decay": 0.01,
    "loss.aux_weight": 0.0,
    "train.seq_start_ratio": 0.0,
    "model.wired": False,
    "data.crop": 224,
    "data.short_edge": 288,
    "data.max_gap": 2,
    "data.zoom": 1.6,
    "data.drift": 0.15,
    "test.min_size": 0,
    "test.max_size": 688,
    "test.max_zoom": 4.0,
    "test.background_bias": 0.5,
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

# For each preset: the size, the number of the encoder's blocks, and the revision of its weights on the hub.
SAM2_MODELS = {
    "sam2_tiny": ("tiny", 12, "de431c4043854a71d8101e17995dfe596bf101a5"),
    "sam2_small": ("small", 16, "ee5bba1d82bb8749febdf90f45e84b687142ba03"),
    "sam2_base_plus": ("base_plus", 24, "b7320756a13354e7530a63935656d35b2f91a290"),
    "sam2_large": ("large", 48, "665f8e2ad61cf5f53d65644ff27c8ee525124610"),
}
SAM2_STAGES: dict[str, dict] = {
    "mose": {},  # The published recipe, for eight large GPUs.
    # Ours: a few videos, on one small GPU or a CPU.
    "finetune": {
        "epochs": 0.0,
        "steps": 200,
        "eval_every": 50,
        "batch_size": 1,
        "picture_every": 0,
        "checkpoint.every": 100,
        "checkpoint.keep": 2,
        "optimizer.lr": 2e-5,
        "schedule.warmup_ratio": 0.05,
        "ema.ratio": 0.2,
        "model.image_size": 256,
        "model.rematerialise": False,
        "model.dropout": 0.0,
        "model.drop_path": 0.0,
        "train.second_start_chance": 0.0,
        "train.mask_chance": 0.75,
        "train.corrections": 1,
        "data.clip_length": 4,
        "data.max_gap": 4,
        "data.max_objects": 2,
        "data.threads": 2,
        "augment.reverse": 0.5,
        "augment.zoom": [0.7, 1.3],
        "augment.merge": 0.7,
    },
}
# The same for the direct path.
MATCHING_TINY = TINY | MATCHING | {"data.crop": 32, "data.zoom": 1.2, "test.memory_gap": 2}
# A check of seconds that SAM 2.1 runs, with a very small network and random weights.
SAM2_TINY = {
    "epochs": 0.0,
    "steps": 30,
    "batch_size": 4,
    "optimizer.lr": 1e-3,
    "optimizer.clip": 5.0,
    "schedule.warmup_ratio": 0.2,
    "model.size": "micro",
    "model.image_size": 32,
    "model.rematerialise": False,
    "train.mask_chance": 0.0,
    "train.corrections": 1,
    "data.clip_length": 2,
    "data.max_objects": 2,
    "data.threads": 2,
    "data.generated.size": [33, 49],
    "data.generated.frames": 4,
    "data.generated.test": 1,
}
# Each of these has a model of its own.
WHOLE = {"quick": QUICK_START, "smoke": TINY, "matching_smoke": MATCHING_TINY, "sam2_smoke": SAM2_TINY}
PRESETS = (*SAM2_MODELS, *SAM2_STAGES, *MODELS, *STAGES, *WHOLE)


def sam2_groups(blocks: int) -> dict:
    """Returns the optimiser's groups: the encoder learns more slowly, and more so with each block towards its input."""
    backbone, encoder_scale, layer_decay = "vision_encoder.backbone", 0.6, 0.9
    layers = ["patch_embed", *(f"blocks.{index}" for index in range(blocks))]
    groups: dict[str, dict] = {"encoder": dict(match=["vision_encoder.*"], lr_scale=encoder_scale)}
    for depth, layer in enumerate(layers):
        scale = encoder_scale * layer_decay ** (len(layers) - depth)
        groups[f"encoder_layer{depth:02d}"] = dict(match=[f"{backbone}.{layer}.*"], lr_scale=scale)
    layer_norms = [f"{part}.*layer_norm*" for part in (backbone, "memory_attention", "mask_decoder.transformer")]
    return groups | {"no_decay": dict(match=["*.bias", *layer_norms], weight_decay=0.0)}


def sam2_config(model: str, stage: str) -> ConfigDict:
    config = sam2()
    size, blocks, revision = SAM2_MODELS[model]
    config.model.update(size=size, pretrained=f"facebook/sam2.1-hiera-{size.replace('_', '-')}@{revision}")
    config.optimizer.groups = sam2_groups(blocks)
    config.update_from_flattened_dict(SAM2_STAGES.get(stage, {}))
    return config


def aot_config(model: str, stage: str) -> ConfigDict:
    config = published()
    config.update_from_flattened_dict(MODELS[model] | STAGES.get(stage, {}))
    if stage == "small":
        config.update_from_flattened_dict(SMALL_DEAOT if config.model.family == "deaot" else {})
        if not config.model.aligned:
            config.data.crop -= 1
        config.update_from_flattened_dict(SMALL_MATCHING if config.model.matching else {})
    if not (config.model.matching or config.model.encoder == "resnet18"):  # Those models are not the original's.
        config.published_at = "https://github.com/yoxu515/aot-benchmark/blob/main/MODEL_ZOO.md"
    config.follows = f"configs/vos.py:{model},pre" if stage.startswith("pre_") else ""
    return config


def get_config(preset: str = "") -> ConfigDict:
    model, stage = choose_presets(preset, model=[*SAM2_MODELS, *MODELS, *WHOLE], stage=[*SAM2_STAGES, *STAGES, *WHOLE])
    if stage in WHOLE or not (model or stage):
        config = sam2() if stage == "sam2_smoke" else published()
        config.update_from_flattened_dict(WHOLE[stage or "quick"])
        return config.lock()
    model = model or {"small": "r18_deaott", "finetune": "sam2_tiny", "mose": "sam2_base_plus"}.get(stage, "aott")
    stages = SAM2_STAGES if model in SAM2_MODELS else STAGES
    if stage and stage not in stages:
        raise UsageError(f"The stage {stage} is not for {model}. Its stages are: {', '.join(stages)}.")
    return (sam2_config if model in SAM2_MODELS else aot_config)(model, stage).lock()


def preset_with_keys_of(saved: ConfigDict) -> str:
    """Returns a preset that has the same keys as a saved config, to give newer keys their defaults."""
    return "sam2_tiny" if "image_size" in saved.get("model", {}) else ""
