"""Semantic segmentation from few labels, helped by depth that is learned from video alone.

Presets are a size, a method and, for the published size, a data set: `configs/segdepth.py:published,classmix,camvid`.
With none, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets, flatten


def defaults() -> ConfigDict:
    config = base_config()
    config.update(task="jaxtrain.recipes.segdepth.task:make_task", seed=42)
    config.optimizer.groups = {
        group: dict(match=[f"{group}*"], lr_scale=1.0) for group in ("encoder", "depth", "segmentation", "pose")
    }
    config.model = dict(
        name="resnet101",  # Of the encoder.
        width=64,  # Of its stem.
        dilated=True,  # Its last stage keeps the stride of 16.
        pretrained="",  # The encoder's ImageNet weights: a hub name or a file.
        frozen_statistics=False,  # The encoder's BatchNorm uses its running ones.
        decoder=dict(widths=[64, 128, 128, 256, 256], norm=False, rates=[6, 12, 18], dropout=0.5),  # From stage 0.
        depth=False,  # Whether there is a depth decoder.
        segmentation="plain",  # Or pad, which exchanges features with the depth decoder, or none.
        head=dict(stages=[0], width=64, hidden=False, stride=1),  # The plain one.
        from_depth=True,  # Under `--weights` without segmentation, its decoder starts as the depth decoder.
        pose=dict(frames="pairs", name="resnet18", width=64, pretrained=""),  # Or all three frames at once.
        # Without `--weights`: a run or an export to take each group from.
        load=dict(encoder="", depth="", segmentation="", pose=""),
        rematerialise=False,  # Compute each forward pass again in the backward pass.
    )
    config.loss = dict(
        # A term with 0 is left out.
        weights=dict(segmentation=1.0, mono=0.0, feature=0.0, pseudo_depth=0.0, consistency=0.0),
        # Monodepth2's options: `average` replaces the least error over the neighbours by their mean.
        mono=dict(ssim=True, average=False, automask=True, smoothness=1e-3, depths=[0.1, 100.0], scales=4),
        berhu=dict(log=False, rows=0.9),  # Below that share of the rows is the car's bonnet.
        confidence=0.968,  # Pseudo-labels weigh as much as the share of pixels that the teacher is this sure of.
        consistency_from=0.0,  # Ours: they count only after this share of the steps.
    )
    # With a consistency weight, a mean teacher labels a second stream of images.
    config.mix = dict(
        stream="unlabelled",  # Or labelled, all, or video for every frame.
        mask="none",  # Or class, depthcomp, depth or depthhist.
        true_labels=False,  # Labelled images of the stream bring their own.
        online_depth=False,  # The student gives the disparity, and learns it on this stream too.
        unmixed_too=False,  # That pass also learns the teacher's labels.
        margin=0.03,
        foreground=[0.0, 0.0],  # The range of depthcomp's least disparity.
        jitter=True,
        blur=True,
    )
    config.disparity = dict(
        weights="",  # A depth run or its export, for stored disparity.
        digest="",  # Of those weights. The run fills it in, and will not go on with others.
        cache="~/.cache/jaxtrain/disparity",  # Where it is kept.
        ahead=True,  # Fill the cache before training, rather than as images come.
    )
    config.data.update(
        classes=[],  # Empty: the data's.
        size=[512, 1024],  # Every image is resized to it,
        crop=[512, 512],  # and cropped for training.
        flip=0.5,  # The chance, left to right.
        jitter=0.0,  # The chance that a sample's colours change, for the networks but not for the depth loss.
        labelled=0,  # How many labels to use, chosen at random; 0: all,
        labelled_list=[],  # unless these positions or names say which.
        labelled_seed=-1,  # Negative: the run's.
        focal=1.0,  # As a share of the width, where the camera is not known.
        gap=1,  # Frames between neighbours in your own videos.
        val_share=0.15,  # Of your own images or videos, unless they are in train/ and val/.
        max_side=1024,  # Video files are held in memory at no more than this size,
        cached_gb=8.0,  # and up to this total.
        generated=dict(train=400, test=100),  # Used while `root` is empty.
    )
    config.test = dict(pictures=20)  # How many held-out images are drawn.
    return config


ON_A_CPU = {
    **{"batch_size": 4, "optimizer.clip": 10.0, "optimizer.weight_decay": 0.01, "test.pictures": 8},
    "model": dict(dilated=False, decoder=dict(norm=True, rates=[2], dropout=0.0), head=dict(width=16)),
    "ema": dict(decay=0.99, rule="teacher"),
}
SIZES: dict[str, dict] = {
    "quick": flatten(ON_A_CPU)
    | {"steps": 900, "optimizer.lr": 4e-3, "data": dict(size=[48, 64], crop=[48, 64], labelled=8)}
    | {"model": dict(name="resnet10", width=12, pose=dict(name="resnet10", width=8)), "loss.mono.scales": 2}
    | {"model.decoder.widths": [8, 16, 16, 32, 32], "loss.consistency_from": 0.5},
    "small": flatten(ON_A_CPU)
    | {"steps": 600, "optimizer.lr": 2e-3, "optimizer.groups.encoder.lr_scale": 0.1, "loss.mono.scales": 2}
    | {"optimizer.groups.pose.lr_scale": 0.1, "data": dict(size=[192, 256], crop=[160, 160], jitter=0.5)}
    | {"model": dict(name="resnet18", pretrained="timm/resnet18.a1_in1k", pose=dict(name="resnet10", width=16))}
    | {"model.decoder.widths": [16, 16, 32, 64, 64], "model.frozen_statistics": True},
    "published": {
        **{"steps": 40_000, "batch_size": 2, "log_every": 100, "picture_every": 100, "data.drop_last": True},
        **{"eval_every": 100, "eval_changes": [100, 2500, 30_000, 500]},
        "optimizer": dict(name="sgd", lr=1e-2, nesterov=False, weight_decay=5e-4, decay_vectors=True, clip=10.0),
        "optimizer.groups": dict(encoder=dict(lr_scale=0.1), pose=dict(lr_scale=1e-4)),
        "schedule": dict(name="multistep", milestones=[30_000], warmup_ratio=0.0),
        **{"model.pretrained": "timm/resnet101.tv_in1k", "model.pose.pretrained": "timm/resnet18.a1_in1k"},
    },
    # A check of seconds that everything runs.
    "smoke": {
        **{"steps": 30, "batch_size": 8, "optimizer.lr": 2e-2, "loss.mono.scales": 1, "test.pictures": 1},
        "model": dict(name="resnet10", width=4, head=dict(width=4), pose=dict(name="resnet10", width=4)),
        "model.decoder": dict(widths=[4] * 5, rates=[1], dropout=0.1),
        "data": dict(size=[32, 48], crop=[32, 32], labelled=4, generated=dict(train=12, test=2)),
    },
}
DEPTH = {
    **{"model.depth": True, "model.segmentation": "none", "loss.weights": dict(segmentation=0.0, mono=1.0)},
    "data.jitter": 0.5,
}
TEACHER = {"loss.weights.consistency": 1.0, "ema": dict(decay=0.99, rule="teacher")}
DEPTHMIX = TEACHER | {"mix": dict(mask="depthcomp", stream="all", true_labels=True)}
METHODS: dict[str, dict] = {
    "depth1": DEPTH,
    "depth2": DEPTH | {"loss.weights.feature": 0.01},
    "labels": {},
    "transfer": {},
    "mean_teacher": TEACHER,
    "classmix": TEACHER | {"mix.mask": "class"},
    "depthmix": DEPTHMIX,
    "pad": DEPTHMIX
    | {"model.depth": True, "model.segmentation": "pad", "loss.weights.mono": 1.0, "mix.online_depth": True},
    "berhu": {"model.depth": True, "loss.weights.pseudo_depth": 1.0},
}
ADAM = {
    "optimizer": dict(name="adam", lr=1e-4, weight_decay=0.0, clip=0.0),
    "optimizer.groups": dict(encoder=dict(lr_scale=1.0), pose=dict(lr_scale=1.0)),
}
# What a method changes at one size.
AT_SIZE: dict[tuple[str, str], dict] = {
    ("published", "depth1"): ADAM
    | {"steps": 300_000, "batch_size": 4, "schedule.milestones": [160_000], "optimizer.frozen": ["encoder.*"]},
    ("published", "depth2"): ADAM
    | {"steps": 50_000, "batch_size": 4, "schedule.name": "constant", "optimizer.lr": 1e-5},
    ("published", "berhu"): ADAM
    | {"model": dict(name="resnet50", pretrained="timm/resnet50.a1_in1k"), "schedule.name": "poly"},
    ("quick", "depth1"): {"steps": 1000, "optimizer.lr": 1e-3},
    ("quick", "depth2"): {"optimizer.lr": 2e-4, "loss.weights.feature": 0.0},
    ("small", "depth1"): {"steps": 300, "optimizer.lr": 5e-4, "optimizer.frozen": ["encoder.*"]},
    ("small", "depth2"): {"steps": 200, "optimizer.lr": 1e-4},
}
DATA_SETS: dict[str, dict] = {
    "camvid": {"data.size": [512, 672], "data.crop": [512, 512], "steps": 20_000, "schedule.milestones": [15_000]},
    "mapillary": {"data.size": [512, 704], "data.crop": [512, 512]},
}
FOLLOWS = {"depth2": "depth1", "transfer": "depth2", "pad": "depth2"}
PRESETS = (*SIZES, *METHODS, *DATA_SETS)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    size, method, data = choose_presets(preset, size=SIZES, method=METHODS, data=DATA_SETS)
    size, method = size or ("published" if data else "quick"), method or "classmix"
    for changes in (SIZES[size], METHODS[method], AT_SIZE.get((size, method), {}), DATA_SETS.get(data, {})):
        config.update_from_flattened_dict(flatten(changes))
    if size == "small":
        config.mix.stream = "all"  # A small set may have no unlabelled image.
    elif size == "published" and config.loss.weights.segmentation:
        config.data.labelled = 100 if data else 372
    if method in FOLLOWS:
        config.follows = f"segdepth:{size},{FOLLOWS[method] if size == 'published' else 'depth1'}"
    return config.lock()
