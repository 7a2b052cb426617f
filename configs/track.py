"""Multi-object tracking with CenterTrack, and its variants.

Presets choose a training recipe, a pretrained backbone, further heads, a variant and a loss weighting, as in
`configs/track.py:kitti,ddd,padnet,gradnorm,grouped`. The default is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets
from jaxtrain.config.pretrained import PRETRAINED
from jaxtrain.data.boxes.classes import COCO_CLASSES, COCO_IDS


def defaults() -> ConfigDict:
    """Returns the settings that the published training recipes have in common."""
    config = base_config()
    config.update(task="jaxtrain.recipes.track.task:make_task", batch_size=32, epochs=70.0, eval_epochs=10.0)
    config.update(history=True)
    config.checkpoint.epochs = 1.0
    config.optimizer.update(name="adam", lr=1.25e-4, decay_vectors=True, nesterov=False)
    config.schedule.update(name="multistep", milestones=[60], per_epoch=True, warmup_ratio=0.0)
    config.model = dict(
        # The heads to add to hm, reg and wh: any of tracking, ddd, pose, ltrb, ltrb_amodal, nuscenes_att and velocity.
        heads=["tracking"],
        backbone="",  # A backbone such as resnet18, or a `file.py:function`. If empty, it is CenterTrack's DLA.
        widths=[16, 32, 64, 128, 256, 512],  # The channels of DLA and the neck at strides 1, 2, 4 and so on.
        depths=[1, 2, 2, 1],  # The depths of the DLA backbone's trees, from stride 4 on.
        node="dcn",  # The neck's kind of convolution: dcn (deformable), conv (1x1) or gcn (pairs of 7x1 and 1x7).
        head_width=256,  # The channels of each head's hidden layers.
        previous_frame=True,  # Whether a network with the tracking head takes the previous frame as an input.
        prior=True,  # Whether a network with the tracking head takes a heatmap of the previous frame's objects.
        pretrained="",  # The backbone's weights, as a hub name or a file. If empty, it starts from random weights.
        shared_bn=False,  # Whether BatchNorm is synchronised, taking its statistics over all devices.
        history=dict(
            frames=0,  # The number of earlier frames whose objects attend to the current one. 0 turns this off.
            slots=100,  # The most objects of each earlier frame that history attention uses.
            frozen=False,  # Whether gradients are stopped at the features of the earlier frames' objects.
            # The probability that an example hides the past of some or all objects, so that history attention learns
            # to start tracks. The original uses 0.
            forget=0.5,
            sharpness=20.0,  # The factor on the cosines in history attention. 0 is the original's flat softmax.
        ),
        radar=dict(
            enabled=False,  # Whether radar points are fused with the image, as in CenterFusion.
            max_distance=60.0,  # Radar points beyond this depth in metres are dropped.
            pillar=[1.5, 0.2, 0.2],  # The height, width and length in metres that each radar point is expanded to.
            depth_unit=60.0,  # The network gets a radar point's depth divided by this many metres.
            widen=False,  # Whether loaded heads that were trained without radar get zero weights for its channels.
        ),
        padnet=dict(
            enabled=False,  # Whether a second stage is added, in which the heads exchange features as in PAD-Net.
            chosen_senders=False,  # Whether each head receives messages from a fixed list of related heads, not all.
            first_stage_weight=1.0,  # The weight of the first stage's loss, where that of the second is 1.
        ),
    )
    config.loss = dict(
        # Whether the angle's cross-entropy is averaged over empty object slots too, as in CenterTrack.
        rot_over_all_slots=False,
        # The loss weight of each head. A weight of 0 removes the head.
        weights=dict(
            hm=1.0,  # The weight of the focal loss on the heatmap of object centres.
            wh=0.1,  # The weight of the loss on a box's width and height.
            reg=1.0,  # The weight of the losses on the offsets of centres and joints within their cells.
            ltrb=0.1,  # The weight of the loss on the offsets from a centre to its box's four sides.
            hps=1.0,  # The weight of the loss on the offsets from a centre to its joints.
            hm_hp=1.0,  # The weight of the focal loss on the heatmap of joints.
            dep=1.0,  # The weight of the loss on depth.
            dim=1.0,  # The weight of the loss on a 3D box's height, width and length.
            rot=1.0,  # The weight of the loss on the observation angle.
            amodel_offset=1.0,  # The weight of the loss on the offset to the projected centre of the 3D box.
            ltrb_amodal=0.1,  # The weight of the loss on the amodal box, which may reach outside the image.
            tracking=1.0,  # The weight of the loss on the offset to an object's centre in the previous frame.
            nuscenes_att=1.0,  # The weight of the loss on nuScenes' attributes, such as moving or parked.
            velocity=1.0,  # The weight of the loss on an object's velocity.
        ),
    )
    config.data.update(
        # The split to train on. If empty, it is train, or train_half where val_half stands in for a missing val.
        train_split="",
        val_share=0.15,  # The fraction of the videos or images that is held out if there is no val and no val_half.
        classes=[],  # The names of the classes. If empty, they are those of the training split.
        class_ids=[],  # The `category_id` of each class in COCO result files. If empty, the training split decides.
        size=[544, 960],  # The height and width of the network's input.
        # Whether the whole frame is fitted into the input. Otherwise its long side is fitted to the input's width,
        # which may cut off the top and bottom.
        whole_frame=False,
        max_objects=128,  # The most objects that a training example learns from.
        min_visibility=0.25,  # MOT's objects are trained on only if at least this fraction of them is visible.
        focal_length=1200.0,  # The focal length in pixels that is assumed without a calibration. 0 assumes none.
        limit=0,  # Only this many videos or images from the start of each split are used. 0 uses all.
        share=1.0,  # The fraction of the frames that is trained on, as a fixed random subset.
        drop_last=True,
        threads=8,
        # The synthetic videos that are used while `data.root` is empty.
        generated=dict(
            train=300,  # The number of generated training videos.
            test=16,  # The number of generated held-out videos.
            frames=12,  # The number of frames in a generated video.
            size=[48, 64],  # The height and width of a generated frame.
        ),
    )
    config.augment = dict(
        # Whether crops have a random position and scale. Otherwise the central crop is jittered by `shift` and `scale`.
        random_crop=True,
        shift=0.0,  # The standard deviation of a jittered crop's shift, as a fraction of its width.
        scale=0.0,  # The standard deviation, and also the limit, of the relative change in a jittered crop's size.
        rotation_std=0.0,  # The standard deviation of the random rotation, in degrees.
        flip=0.5,  # The probability of a horizontal flip.
        colour=0.4,  # The jitter of brightness, contrast and saturation. Any value but 0 also adds lighting noise.
        frame_gap=2,  # In training, the previous frame is drawn from this many frames before or after the current one.
        # Whether the previous frame shares the current frame's crop instead of a jittered one. A frame that is paired
        # with itself is always jittered.
        same_crop=False,
        # The noise in the prior heatmap, which simulates a tracker's mistakes.
        prior=dict(
            jitter=0.05,  # The standard deviation of a prior peak's position, as a fraction of its box's size.
            lost=0.4,  # The probability that an object's peak is missing from the prior heatmap.
            false=0.1,  # The probability that an object in the prior heatmap gets a second, false peak.
        ),
    )
    config.test = dict(
        # The score that selects the best checkpoint: MOTA, IDF1, HOTA, AP, AP50, AP75, pose_AP, depth_error or loss.
        # If empty, it is MOTA for tracking and AP for detection.
        metric="",
        top_k=100,  # The number of heatmap peaks that are decoded in each frame.
        threshold=0.3,  # A detection is tracked, or counts in the depth error, only if its score exceeds this.
        new_threshold=0.0,  # A detection starts a track only if its score exceeds this as well as `threshold`.
        prior_threshold=0.0,  # The lowest score with which a track appears in the prior heatmap of the following frame.
        detection_threshold=0.0,  # Where nothing is tracked, a detection is kept only if its score exceeds this.
        matching="greedy",  # How detections are matched to tracks: greedy or hungarian.
        max_age=0,  # A track ends after this many frames in a row without a detection. 0 ends it at the first.
        public=False,  # Whether tracks start only at the public detections in MOT's det/det.txt.
        flip=False,  # Whether predictions are averaged with those for the flipped frame.
        # In the nuScenes submission, NMS drops a box within this many metres of a better one of its class. 0 keeps all.
        nms_distance=0.0,
        shown_from=0.3,  # The lowest score of a detection that is drawn in pictures.
        blend=0.7,  # The opacity of heatmaps in pictures.
    )
    return config


def class_settings(names: list[str], ids: list[int] | None = None) -> dict:
    """Returns the overrides for those classes, whose ids count from 1 by default."""
    return {"data.classes": names, "data.class_ids": ids or list(range(1, len(names) + 1))}


def batch_settings(batch_size: int) -> dict:
    """Returns the overrides for a batch size, with the learning rate scaled linearly to it."""
    return {"batch_size": batch_size, "optimizer.lr": 1.25e-4 * batch_size / 32}


NUSCENES_CLASSES = [
    "car",
    "truck",
    "bus",
    "trailer",
    "construction_vehicle",
    "pedestrian",
    "motorcycle",
    "bicycle",
    "traffic_cone",
    "barrier",
]
NUSCENES = {**class_settings(NUSCENES_CLASSES), "data.size": [448, 800]}
STILL_IMAGES = {"data.size": [512, 512], "augment.shift": 0.05, "augment.scale": 0.05}
LONG_SCHEDULE = {"epochs": 140.0, "schedule.milestones": [90, 120]}
PEDESTRIANS = {
    **class_settings(["pedestrian"]),
    "model.heads": ["tracking", "ltrb_amodal"],
    "test.threshold": 0.4,
    "test.prior_threshold": 0.5,
}
# The CPU presets are not the original's: they are short runs of AdamW on a narrow network without deformable layers.
ON_A_CPU = {
    "model.widths": [8, 16, 32, 48, 64],
    "model.depths": [1, 1, 1],
    "model.node": "conv",
    "model.head_width": 32,
    "epochs": 0.0,
    "eval_epochs": 0.0,
    "checkpoint.epochs": 0.0,
    "batch_size": 8,
    "optimizer.name": "adamw",
    "optimizer.lr": 1e-2,
    "schedule.name": "cosine",
    "schedule.per_epoch": False,
    "schedule.warmup_ratio": 0.05,
    "loss.weights.wh": 0.5,
    "loss.weights.ltrb_amodal": 0.5,
    "data.whole_frame": True,
    "data.drop_last": False,
    "data.threads": 2,
    "augment.random_crop": False,
    "augment.shift": 0.01,
    "augment.scale": 0.05,
    "augment.colour": 0.1,
    "augment.same_crop": True,
    "augment.prior.lost": 0.7,  # A short run would otherwise learn to copy the prior heatmap and ignore the image.
}
NO_AUGMENTATION = {"augment.shift": 0.0, "augment.scale": 0.0, "augment.flip": 0.0, "augment.colour": 0.0}
ON_REAL_FRAMES = {
    **ON_A_CPU,
    "model.heads": ["tracking", "ltrb_amodal"],
    "model.widths": [4, 16, 32, 64, 128],
    "model.head_width": 48,
    "data.size": [288, 512],
    "batch_size": 2,
    "optimizer.lr": 5e-3,
    "optimizer.betas": [0.9, 0.99],
    "loss.weights.hm": 3.0,
    "loss.weights.wh": 0.1,
}
ON_GENERATED_VIDEOS = {**ON_A_CPU, "steps_per_epoch": 50.0, "data.max_objects": 16, "model.history.slots": 8}
RECIPES: dict[str, dict] = {
    "quick": {
        **ON_GENERATED_VIDEOS,
        "steps": 1200,
        "data.size": [48, 64],
        # With a more reliable prior heatmap, some runs learn to copy it and never end their false tracks.
        "augment.prior.lost": 0.9,
        "augment.prior.false": 0.3,
    },
    # This is the quick start for 3D, on generated cuboids.
    "street": {
        **ON_GENERATED_VIDEOS,
        "steps": 800,
        "data.size": [64, 96],
        "data.generated": dict(train=1000, test=50, frames=2, size=[64, 96]),
        "model.heads": ["ddd"],
        "model.radar.depth_unit": 2.0,  # A short run notices the radar only if it is large beside the image features.
        "model.radar.pillar": [1.5, 0.8, 0.8],  # Narrower pillars would not cover a cell of so small a grid.
        "augment.scale": 0.0,
        "test.metric": "depth_error",
    },
    "small": {**ON_REAL_FRAMES, "steps": 5000, "eval_every": 1000},
    # Overfitting a few frames checks the data, and says nothing about accuracy.
    "fit": {
        **ON_REAL_FRAMES,
        **NO_AUGMENTATION,
        "steps": 1100,
        "data.train_split": "train",
        "data.split": "train",
        "data.min_visibility": 0.0,
    },
    "mot17": {**PEDESTRIANS, "data.max_objects": 256, "augment.same_crop": True, "test.metric": "MOTA"},
    "crowdhuman": {**PEDESTRIANS, **STILL_IMAGES, **LONG_SCHEDULE, **batch_settings(64), "test.metric": "AP"},
    "kitti": {
        **class_settings(["Pedestrian", "Car", "Cyclist"]),
        "batch_size": 16,
        "data.size": [384, 1280],
        "data.max_objects": 50,
        "augment.same_crop": True,
        "augment.prior.lost": 0.2,
        "test.metric": "MOTA",
        "test.threshold": 0.4,
    },
    "coco": {**class_settings(COCO_CLASSES, COCO_IDS), **STILL_IMAGES, **batch_settings(128), "test.metric": "AP"},
    "coco_pose": {
        **class_settings(["person"]),
        **STILL_IMAGES,
        **batch_settings(128),
        "model.heads": ["tracking", "pose"],
        "data.max_objects": 32,
        "test.metric": "pose_AP",
    },
    "nuscenes_detect": {
        **NUSCENES,
        **LONG_SCHEDULE,
        **batch_settings(128),
        "model.heads": ["ddd"],
        "test.metric": "AP",
    },
    "nuscenes": {
        **NUSCENES,
        **batch_settings(64),
        "follows": "track:nuscenes_detect",
        "model.heads": ["tracking", "ddd"],
        "augment.shift": 0.01,
        "augment.scale": 0.05,
        "test.metric": "MOTA",
        "test.threshold": 0.1,
    },
    "centerfusion": {
        **NUSCENES,
        "follows": "track:nuscenes_detect",
        "epochs": 60.0,
        "schedule.milestones": [50],
        "optimizer.lr": 2.5e-4,
        "model.heads": ["ddd", "nuscenes_att", "velocity"],
        "model.radar.enabled": True,
        "augment.random_crop": False,
        "augment.shift": 0.1,
        "test.metric": "AP",
    },
    # The smoke test checks in a few seconds that everything runs.
    "smoke": {
        **ON_A_CPU,
        **NO_AUGMENTATION,
        "steps": 30,
        "batch_size": 4,
        "model.widths": [4, 8, 8, 8],
        "model.depths": [1, 1],
        "model.node": "dcn",
        "model.head_width": 8,
        "model.shared_bn": True,
        "model.history.slots": 4,
        "data.size": [32, 48],
        "data.max_objects": 4,
        "data.generated": dict(train=2, test=2, frames=3, size=[32, 48]),
        "test.top_k": 8,
    },
}
# The entries that a preset adds to `model.heads`.
EXTRA_HEADS = {"ddd": ["ddd"], "pose": ["pose"], "fusion": ["ddd", "nuscenes_att", "velocity"]}
VARIANTS: dict[str, dict] = {
    # The prior heatmap is the easiest sign that an object is old. A network that copies it never ends a false track.
    "history": {"model.history.frames": 4, "model.prior": False},
    "padnet": {"model.padnet.enabled": True},
    "fusion": {"model.radar.enabled": True, "augment.random_crop": False, "augment.scale": 0.0},
}
# What changes in `small` when the backbone is pretrained, and each step costs more.
SMALL_FINE_TUNING = {"steps": 1000, "eval_every": 250, "optimizer.lr": 3e-3}
WEIGHTINGS = ("uniform", "dwa", "uncertainty", "gradnorm")
DETECTION_LOSSES = "loss_hm+loss_reg+loss_wh"
DDD_LOSSES = "loss_dep+loss_dim+loss_rot+loss_amodel_offset"
PRESETS = (*RECIPES, *PRETRAINED, *EXTRA_HEADS, "history", "padnet", *WEIGHTINGS, "grouped")


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    recipe, backbone, task, variant, weighting, grouped = choose_presets(
        preset,
        recipe=RECIPES,
        backbone=PRETRAINED,
        task=("ddd", "pose"),
        variant=VARIANTS,
        weighting=WEIGHTINGS,
        grouping=["grouped"],
    )
    if not recipe:
        recipe = "small" if backbone else "street" if task == "ddd" or variant == "fusion" else "quick"
    config.update_from_flattened_dict(RECIPES[recipe] | VARIANTS.get(variant, {}))
    if backbone:
        config.update_from_flattened_dict(PRETRAINED[backbone].settings("base"))
        config.update_from_flattened_dict(SMALL_FINE_TUNING if recipe == "small" else {})
    elif recipe in ("mot17", "crowdhuman", "kitti", "coco", "coco_pose", "nuscenes_detect", "nuscenes", "centerfusion"):
        config.published_at = "https://github.com/xingyizhou/CenterTrack/blob/master/readme/MODEL_ZOO.md"
    heads = config.model.heads + EXTRA_HEADS.get(task, []) + EXTRA_HEADS.get(variant, [])
    config.model.heads = list(dict.fromkeys(heads))
    config.weighting.name = weighting or "none"
    if grouped:
        config.weighting.groups = [DETECTION_LOSSES, DDD_LOSSES] if "ddd" in heads else [DETECTION_LOSSES]
    if (recipe, variant) == ("mot17", "history"):
        config.update_from_flattened_dict({"test.metric": "loss", "eval_epochs": 1.0})
    if (recipe, variant) == ("quick", "history"):
        config.steps = 1500
        config.model.history.update(frames=1, forget=0.8)
    return config.lock()
