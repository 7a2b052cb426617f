"""Semantic segmentation from few labels, helped by depth that is learned from video alone.

A preset names a size, a method and, for the published size, a data set, as in
`configs/segdepth.py:published,classmix,camvid`. Without one, this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets, flatten


def defaults() -> ConfigDict:
    config = base_config()
    config.task = "jaxtrain.recipes.segdepth.task:make_task"
    config.seed = 42
    config.optimizer.groups = {
        group: dict(match=[f"{group}*"], lr_scale=1.0) for group in ("encoder", "depth", "segmentation", "pose")
    }
    config.model = dict(
        name="resnet101",  # The encoder: a backbone such as resnet50 or dinov2_small, or a `file.py:function`.
        width=64,  # The number of channels in the encoder's stem, if that is one of resnet10 to resnet101.
        dilated=True,  # Dilate the encoder's last stage instead of striding it, for an output stride of 16.
        pretrained="",  # A hub name or a file with the encoder's ImageNet weights.
        frozen_statistics=False,  # Keep the encoder's BatchNorm on its running statistics during training.
        decoder=dict(
            widths=[64, 128, 128, 256, 256],  # The channels of the decoder's five stages, from the finest.
            norm=False,  # Use BatchNorm in the decoder's convolution blocks.
            rates=[6, 12, 18],  # The dilation rates of the decoder's atrous spatial pyramid pooling (ASPP).
            dropout=0.5,  # The dropout rate after the decoder's ASPP.
        ),
        depth=False,  # Whether the model has a depth decoder.
        # The segmentation decoder: plain, none, or pad, which exchanges features with the depth decoder as in PAD-Net.
        segmentation="plain",
        head=dict(
            stages=[0],  # The decoder stages that the plain segmentation head reads. Stage i has stride 2^i.
            width=64,  # The number of channels that the plain head projects each stage to.
            hidden=False,  # Give the plain head a hidden 3x3 convolution, with BatchNorm and dropout.
            stride=1,  # The stride that the plain head works at. Its logits are upsampled to the image's size.
        ),
        from_depth=True,  # If `--weights` has no segmentation decoder, initialise it from the depth decoder.
        pose=dict(
            frames="pairs",  # Whether the pose network sees two frames at a time (pairs) or all three at once (all).
            name="resnet18",  # The architecture of the pose network's encoder.
            width=64,  # The number of channels in the stem of the pose network's encoder.
            pretrained="",  # A hub name or a file with ImageNet weights for the pose network's encoder.
        ),
        load=dict(
            encoder="",  # A run or an export to initialise the encoder from, if `--weights` is not given.
            depth="",  # A run or an export to initialise the depth decoder from, if `--weights` is not given.
            # A run or an export to initialise the segmentation decoder from, if `--weights` is not given.
            segmentation="",
            pose="",  # A run or an export to initialise the pose network from, if `--weights` is not given.
        ),
        rematerialise=False,  # Use gradient checkpointing: recompute each forward pass during the backward pass.
    )
    config.loss = dict(
        # A term whose weight is 0 is not computed.
        weights=dict(
            segmentation=1.0,  # The weight of the cross-entropy on labelled images.
            mono=0.0,  # The weight of Monodepth2's self-supervised depth loss.
            feature=0.0,  # The weight of the distance between the encoder's features and a frozen ImageNet encoder's.
            pseudo_depth=0.0,  # The weight of the berHu loss against the disparity from `disparity.weights`.
            consistency=0.0,  # The weight of the cross-entropy against the mean teacher's pseudo-labels.
        ),
        mono=dict(
            ssim=True,  # Combine SSIM with L1 in the photometric error, instead of using L1 alone.
            average=False,  # Average the photometric error over both neighbouring frames instead of taking the minimum.
            automask=True,  # Ignore pixels that match a neighbouring frame better without any warp.
            smoothness=1e-3,  # The weight of the edge-aware smoothness penalty on the disparity.
            depths=[0.1, 100.0],  # The least and the greatest depth that the network can predict.
            scales=4,  # How many of the decoder's scales the depth loss is computed at, from the finest.
        ),
        berhu=dict(
            log=False,  # Compare log(1 + disparity) in the berHu loss.
            rows=0.9,  # The top fraction of the rows that the berHu loss covers. It leaves out the car's bonnet.
        ),
        # The pseudo-label loss is scaled by the fraction of pixels where the teacher's probability reaches this.
        confidence=0.968,
        consistency_from=0.0,  # The fraction of the steps after which pseudo-labels count. The original has no delay.
    )
    # With `loss.weights.consistency`, a mean teacher (the EMA of the weights) labels a second stream of images.
    config.mix = dict(
        stream="unlabelled",  # The second stream's images: unlabelled, labelled, all, or video for every video frame.
        # How two images are mixed: none, class (ClassMix), depthcomp (DepthMix), or a random disparity threshold that
        # is uniform (depth) or follows the image's histogram (depthhist).
        mask="none",
        true_labels=False,  # Use the true labels of the second stream's labelled images instead of pseudo-labels.
        # Mix by the student's own disparity instead of the stored one, and train its depth on the second stream too.
        online_depth=False,
        unmixed_too=False,  # With `mix.online_depth`, apply the pseudo-label loss to the unmixed images too.
        margin=0.03,  # How much lower a pixel's disparity may be than the other image's for DepthMix to paste it.
        foreground=[0.0, 0.0],  # The range of each image's random least disparity for DepthMix to paste a pixel.
        jitter=True,  # Apply colour jitter to the mixed images, in 80% of the steps.
        blur=True,  # Apply Gaussian blur to the mixed images, in half of the steps.
    )
    config.disparity = dict(
        weights="",  # A depth run or its export, which computes the stored disparity for mixing and for the berHu loss.
        digest="",  # The hash of `disparity.weights`. A run fills it in, and refuses to resume with other weights.
        cache="~/.cache/jaxtrain/disparity",  # The folder where computed disparity maps are stored.
        ahead=True,  # Compute all disparity maps before training, instead of when each is first needed.
    )
    config.data.update(
        classes=[],  # The names of the classes. If empty, they are read from the data.
        size=[512, 1024],  # The height and width that every image is resized to.
        crop=[512, 512],  # The height and width of the random training crop.
        flip=0.5,  # The probability of a horizontal flip.
        jitter=0.0,  # The probability of colour jitter on the networks' input. The depth loss sees the true colours.
        labelled=0,  # How many randomly chosen training images keep their labels. With 0, all do.
        labelled_list=[],  # The positions or names of the images that keep their labels. It overrides `data.labelled`.
        labelled_seed=-1,  # The seed that chooses the labelled images. If negative, `seed` is used.
        focal=1.0,  # The focal length as a fraction of the image's width, for data without camera intrinsics.
        gap=1,  # How many frames apart an image and its neighbours are in your own videos.
        val_share=0.15,  # The held-out fraction of your own images or videos, unless they are in train/ and val/.
        max_side=1024,  # The longest side of a video file's frames as they are held in memory.
        cached_gb=8.0,  # The most memory, in GB, that the frames of video files may take.
        generated=dict(
            train=400,  # How many training scenes are generated while `data.root` is empty.
            test=100,  # How many held-out scenes are generated while `data.root` is empty.
        ),
    )
    config.test = dict(
        pictures=20,  # The most images that a picture of an evaluation or of a training batch shows.
    )
    return config


ON_A_CPU = {
    "batch_size": 4,
    "model.dilated": False,
    "model.decoder": dict(norm=True, rates=[2], dropout=0.0),
    "model.head.width": 16,
    "loss.mono.scales": 2,
    "optimizer": dict(clip=10.0, weight_decay=0.01),
    "ema": dict(decay=0.99, rule="teacher"),
    "test.pictures": 8,
}
SIZES: dict[str, dict] = {
    "quick": {
        **ON_A_CPU,
        "steps": 900,
        "model": dict(name="resnet10", width=12),
        "model.decoder.widths": [8, 16, 16, 32, 32],
        "model.pose": dict(name="resnet10", width=8),
        "loss.consistency_from": 0.5,
        "optimizer.lr": 4e-3,
        "data": dict(size=[48, 64], crop=[48, 64], labelled=8),
    },
    "small": {
        **ON_A_CPU,
        "steps": 600,
        "eval_every": 100,
        "model": dict(name="resnet18", pretrained="timm/resnet18.a1_in1k", frozen_statistics=True),
        "model.decoder.widths": [16, 16, 32, 64, 64],
        "model.pose": dict(name="resnet10", width=16),
        "optimizer.lr": 2e-3,
        "optimizer.groups": dict(encoder=dict(lr_scale=0.1), pose=dict(lr_scale=0.1)),
        "data": dict(size=[192, 256], crop=[160, 160], jitter=0.5),
    },
    "published": {
        "steps": 40_000,
        "batch_size": 2,
        "model.pretrained": "timm/resnet101.tv_in1k",
        "model.pose.pretrained": "timm/resnet18.a1_in1k",
        "optimizer": dict(name="sgd", lr=1e-2, nesterov=False, weight_decay=5e-4, decay_vectors=True, clip=10.0),
        "optimizer.groups": dict(encoder=dict(lr_scale=0.1), pose=dict(lr_scale=1e-4)),
        "schedule": dict(name="multistep", milestones=[30_000], warmup_ratio=0.0),
        "data.drop_last": True,
        "eval_every": 100,
        "eval_changes": [100, 2500, 30_000, 500],
        "log_every": 100,
        "picture_every": 100,
    },
    # The smoke test checks in seconds that everything runs.
    "smoke": {
        "steps": 30,
        "batch_size": 8,
        "model": dict(name="resnet10", width=4, head=dict(width=4), pose=dict(name="resnet10", width=4)),
        "model.decoder": dict(widths=[4, 4, 4, 4, 4], rates=[1], dropout=0.1),
        "loss.mono.scales": 1,
        "optimizer.lr": 2e-2,
        "data": dict(size=[32, 48], crop=[32, 32], labelled=4, generated=dict(train=12, test=2)),
        "test.pictures": 1,
    },
}

DEPTH_ONLY = {
    "model": dict(depth=True, segmentation="none"),
    "loss.weights": dict(segmentation=0.0, mono=1.0),
    "data.jitter": 0.5,
}
MEAN_TEACHER = {"loss.weights.consistency": 1.0, "ema": dict(decay=0.99, rule="teacher")}
DEPTHMIX = {**MEAN_TEACHER, "mix": dict(mask="depthcomp", stream="all", true_labels=True)}
METHODS: dict[str, dict] = {
    "depth1": DEPTH_ONLY,
    "depth2": {**DEPTH_ONLY, "loss.weights.feature": 0.01},
    "labels": {},
    "transfer": {},
    "mean_teacher": MEAN_TEACHER,
    "classmix": {**MEAN_TEACHER, "mix.mask": "class"},
    "depthmix": DEPTHMIX,
    "pad": {
        **DEPTHMIX,
        "model": dict(depth=True, segmentation="pad"),
        "loss.weights.mono": 1.0,
        "mix.online_depth": True,
    },
    "berhu": {"model.depth": True, "loss.weights.pseudo_depth": 1.0},
}

ADAM = {
    "optimizer": dict(name="adam", lr=1e-4, weight_decay=0.0, clip=0.0),
    "optimizer.groups": dict(encoder=dict(lr_scale=1.0), pose=dict(lr_scale=1.0)),
}
# What a method changes at one size only, by (size, method).
METHODS_AT_SIZE: dict[tuple[str, str], dict] = {
    ("published", "depth1"): {
        **ADAM,
        "steps": 300_000,
        "batch_size": 4,
        "optimizer.frozen": ["encoder.*"],
        "schedule.milestones": [160_000],
    },
    ("published", "depth2"): {
        **ADAM,
        "steps": 50_000,
        "batch_size": 4,
        "optimizer.lr": 1e-5,
        "schedule.name": "constant",
    },
    ("published", "berhu"): {
        **ADAM,
        "model": dict(name="resnet50", pretrained="timm/resnet50.a1_in1k"),
        "schedule.name": "poly",
    },
    ("quick", "depth1"): {"steps": 1000, "optimizer.lr": 1e-3},
    ("quick", "depth2"): {"optimizer.lr": 2e-4, "loss.weights.feature": 0.0},
    ("small", "depth1"): {"steps": 300, "optimizer.lr": 5e-4, "optimizer.frozen": ["encoder.*"]},
    ("small", "depth2"): {"steps": 200, "optimizer.lr": 1e-4},
}
DATA_SETS: dict[str, dict] = {
    "camvid": {"data.size": [512, 672], "data.crop": [512, 512], "steps": 20_000, "schedule.milestones": [15_000]},
    "mapillary": {"data.size": [512, 704], "data.crop": [512, 512]},
}
# The method whose weights each of these starts from at the published size. At other sizes, all start from depth1.
PREVIOUS_STAGES = {"depth2": "depth1", "transfer": "depth2", "pad": "depth2"}
PRESETS = (*SIZES, *METHODS, *DATA_SETS)


def get_config(preset: str = "") -> ConfigDict:
    size, method, data_set = choose_presets(preset, size=SIZES, method=METHODS, data=DATA_SETS)
    if not size:
        size = "published" if data_set else "quick"
    method = method or "classmix"

    config = defaults()
    for changes in (SIZES[size], METHODS[method], METHODS_AT_SIZE.get((size, method), {}), DATA_SETS.get(data_set, {})):
        config.update_from_flattened_dict(flatten(changes))
    if size == "small":
        config.mix.stream = "all"  # A small data set may have no unlabelled image.
    elif size == "published" and config.loss.weights.segmentation:
        config.data.labelled = 100 if data_set else 372
    if method in PREVIOUS_STAGES:
        previous_stage = PREVIOUS_STAGES[method] if size == "published" else "depth1"
        config.follows = f"segdepth:{size},{previous_stage}"
    return config.lock()
