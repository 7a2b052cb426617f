"""Multi-object tracking with CenterTrack, and its variants.

Presets are a recipe, variants and a weighting, as in `configs/track.py:kitti,ddd,padnet,gradnorm,grouped`. With none,
this is the quick start.
"""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets
from jaxtrain.data.boxes.classes import COCO_CLASSES, COCO_IDS


def defaults() -> ConfigDict:
    """What the published recipes have in common."""
    config = base_config()
    config.update(task="jaxtrain.recipes.track.task:make_task", batch_size=32, epochs=70.0, eval_epochs=10.0)
    config.update(history=True)
    config.checkpoint.epochs = 1.0
    config.optimizer.update(name="adam", lr=1.25e-4, decay_vectors=True, nesterov=False)
    config.schedule.update(name="multistep", milestones=[60], per_epoch=True, warmup_ratio=0.0)
    config.model = dict(
        heads=["tracking"],  # Besides hm, reg and wh: tracking, ddd, pose, ltrb, ltrb_amodal, nuscenes_att, velocity.
        widths=[16, 32, 64, 128, 256, 512],  # Of DLA-34, at strides 1 to 32.
        depths=[1, 2, 2, 1],  # Of its trees.
        node="dcn",  # Deformable; or conv or gcn.
        head_width=256,  # Channels of each head's hidden layer.
        previous_frame=True,  # With the tracking head, the network sees that frame,
        prior=True,  # and a heat map of the objects in it.
        pretrained="",  # An ImageNet DLA-34, as a file or a hub name.
        shared_bn=False,  # BatchNorm takes its statistics over all devices.
        history=dict(
            frames=0,  # Attend from the objects of so many earlier frames.
            slots=100,  # The most objects of each.
            frozen=False,  # No gradient flows through their features.
            forget=0.5,  # The chance that some or all of an example's objects are made new; the original's is 0.
        ),
        radar=dict(
            enabled=False,  # Fuse radar points, as CenterFusion does.
            max_distance=60.0,  # In metres, like the pillars' height, width and length.
            pillar=[1.5, 0.2, 0.2],  # What each point is grown to.
            depth_unit=60.0,  # The network sees a point's depth divided by this.
            widen=False,  # Give the heads of loaded weights that never saw radar inputs for it.
        ),
        padnet=dict(
            enabled=False,  # Add a second stage in which the heads exchange features.
            chosen_senders=False,  # Heads hear only from those that should help them.
            first_stage_weight=1.0,  # Of the first stage's loss.
        ),
    )
    config.loss = dict(rot_over_all_slots=False)  # As CenterTrack does, which counts the empty ones too.
    # A weight of 0 removes its head.
    config.loss.weights = dict(hm=1.0, wh=0.1, reg=1.0, ltrb=0.1, hps=1.0, hm_hp=1.0, dep=1.0, dim=1.0, rot=1.0)
    config.loss.weights.update(amodel_offset=1.0, ltrb_amodal=0.1, tracking=1.0, nuscenes_att=1.0, velocity=1.0)
    config.data.update(
        train_split="",  # Empty: train, or train_half where the data has no val, which then means val_half.
        val_share=0.15,  # The share of the videos or images that is held out if there is no val and no val_half.
        classes=[],  # Their names; empty: those of the training split.
        class_ids=[],  # What COCO's result files call them.
        size=[544, 960],  # The input's height and width.
        whole_frame=False,  # Fit all of a frame into the input, and not only its long side into the width.
        max_objects=128,  # In a training example.
        min_visibility=0.25,  # Of MOT's objects, to be trained on.
        focal_length=1200.0,  # In pixels, where there is no calibration; 0: assume none.
        limit=0,  # Use only the first so many videos or images of each split; 0: all.
        share=1.0,  # Train on a fixed random share of the frames.
        drop_last=True,
        threads=8,
        generated=dict(train=300, test=16, frames=12, size=[48, 64]),  # Videos, used while `root` is empty.
    )
    config.augment = dict(
        random_crop=True,  # Otherwise the middle is jittered by `shift` and `scale`, as the previous frame's crop is.
        shift=0.0,  # As a share of the size,
        scale=0.0,  # like this.
        rotation_std=0.0,  # In degrees.
        flip=0.5,  # The chance, left to right.
        colour=0.4,  # The jitter of brightness, contrast and saturation; unless 0, with lighting noise.
        frame_gap=2,  # How far the previous frame may be, in either direction.
        same_crop=False,  # Unless it is this frame, its crop is not jittered.
        prior=dict(jitter=0.05, lost=0.4, false=0.1),  # How far peaks stray; the chances of none and of a second.
    )
    config.test = dict(
        metric="",  # Empty: MOTA for tracks and AP for detections; or IDF1, HOTA, AP50, pose_AP, depth_error, loss.
        top_k=100,  # Peaks that are decoded in a frame.
        threshold=0.3,  # The score that a detection needs to be tracked,
        new_threshold=0.0,  # and besides that to start a track,
        prior_threshold=0.0,  # or to appear in the next heat map.
        detection_threshold=0.0,  # The score that it needs where nothing is tracked.
        matching="greedy",  # Or hungarian.
        max_age=0,  # A track ends when it has been lost in so many frames in a row, or at once.
        public=False,  # Start tracks only at MOT's det/det.txt.
        flip=False,  # Average with the mirrored frame.
        nms_distance=0.0,  # In metres: of nuScenes' boxes that are closer, only the best is kept.
        shown_from=0.3,  # The lowest score in pictures.
        blend=0.7,  # How much of a picture a heat map covers.
    )
    return config


def classes(names: list[str], metric: str, ids: list[int] | None = None) -> dict:
    return {"data.classes": names, "data.class_ids": ids or list(range(1, len(names) + 1)), "test.metric": metric}


NUSCENES = "car truck bus trailer construction_vehicle pedestrian motorcycle bicycle traffic_cone barrier"
STILLS = {"data.size": [512, 512], "augment.shift": 0.05, "augment.scale": 0.05}
LONG = {"epochs": 140.0, "schedule.milestones": [90, 120]}
BATCH_64, BATCH_128 = ({"batch_size": size, "optimizer.lr": 1.25e-4 * size / 32} for size in (64, 128))
PEDESTRIANS = {"model.heads": ["tracking", "ltrb_amodal"], "test.threshold": 0.4, "test.prior_threshold": 0.5}
IN_3D = {"data.size": [448, 800], "model.heads": ["ddd"], "augment.random_crop": False} | classes(
    NUSCENES.split(), "AP"
)
# Ours: a small network without deformation, and a short run of AdamW.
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
    "augment.prior.lost": 0.7,  # A short run would otherwise learn to copy the heat map, and not to look.
}
UNAUGMENTED = {f"augment.{key}": 0.0 for key in ("shift", "scale", "flip", "colour")}
ON_REAL_FRAMES = ON_A_CPU | PEDESTRIANS | {"data.size": [288, 512], "batch_size": 2, "optimizer.lr": 5e-3}
ON_REAL_FRAMES |= {"model.widths": [4, 16, 32, 64, 128], "model.head_width": 48, "optimizer.betas": [0.9, 0.99]}
ON_REAL_FRAMES |= {"loss.weights.hm": 3.0, "loss.weights.wh": 0.1, "test.threshold": 0.3, "test.prior_threshold": 0.0}
GENERATED = ON_A_CPU | {"steps": 800, "steps_per_epoch": 50.0, "data.max_objects": 16, "model.history.slots": 8}
RECIPES: dict[str, dict] = {
    # With a more trustworthy heat map, some runs copy it and keep their false tracks.
    "quick": GENERATED | {"data.size": [48, 64], "steps": 1200, "augment.prior.lost": 0.9, "augment.prior.false": 0.3},
    # Cuboids, for 3D. The pillars are wide enough to cover a cell of so small a grid, and the radar's depth is
    # large enough beside the camera's features for a short run to notice it.
    "street": GENERATED
    | {"data.size": [64, 96], "data.generated": dict(train=1000, test=50, frames=2, size=[64, 96])}
    | {"model.heads": ["ddd"], "test.metric": "depth_error", "augment.scale": 0.0}
    | {"model.radar.depth_unit": 2.0, "model.radar.pillar": [1.5, 0.8, 0.8]},
    "small": ON_REAL_FRAMES | {"steps": 5000, "eval_every": 1000},
    # Whether a model can learn a few frames by heart, which checks the data and says nothing of accuracy.
    "fit": ON_REAL_FRAMES
    | UNAUGMENTED
    | {"steps": 1100, "data.train_split": "train", "data.split": "train", "data.min_visibility": 0.0},
    "mot17": PEDESTRIANS | classes(["pedestrian"], "MOTA") | {"data.max_objects": 256, "augment.same_crop": True},
    "crowdhuman": PEDESTRIANS | classes(["pedestrian"], "AP") | STILLS | LONG | BATCH_64,
    "kitti": classes(["Pedestrian", "Car", "Cyclist"], "MOTA")
    | {"data.size": [384, 1280], "data.max_objects": 50, "batch_size": 16, "test.threshold": 0.4}
    | {"augment.same_crop": True, "augment.prior.lost": 0.2},
    "coco": classes(COCO_CLASSES, "AP", COCO_IDS) | STILLS | BATCH_128,
    "coco_pose": classes(["person"], "pose_AP")
    | STILLS
    | BATCH_128
    | {"model.heads": ["tracking", "pose"], "data.max_objects": 32},
    "nuscenes_detect": IN_3D | LONG | BATCH_128 | {"augment.random_crop": True},
    "nuscenes": IN_3D
    | BATCH_64
    | {"model.heads": ["tracking", "ddd"], "test.metric": "MOTA", "test.threshold": 0.1}
    | {"augment.random_crop": True, "augment.shift": 0.01, "augment.scale": 0.05, "follows": "track:nuscenes_detect"},
    "centerfusion": IN_3D
    | {"model.heads": ["ddd", "nuscenes_att", "velocity"], "model.radar.enabled": True, "augment.shift": 0.1}
    | {"epochs": 60.0, "schedule.milestones": [50], "optimizer.lr": 2.5e-4, "follows": "track:nuscenes_detect"},
    # A check of seconds that everything runs.
    "smoke": ON_A_CPU
    | UNAUGMENTED
    | {"steps": 30, "batch_size": 4, "model.shared_bn": True, "model.node": "dcn", "model.head_width": 8}
    | {"model.widths": [4, 8, 8, 8], "model.depths": [1, 1], "model.history.slots": 4, "test.top_k": 8}
    | {"data.size": [32, 48], "data.max_objects": 4, "data.generated": dict(train=2, test=2, frames=3, size=[32, 48])},
}
HEADS = {"ddd": ["ddd"], "pose": ["pose"], "fusion": ["ddd", "nuscenes_att", "velocity"]}
VARIANTS: dict[str, dict] = {
    "history": {"model.history.frames": 4},
    "padnet": {"model.padnet.enabled": True},
    "fusion": {"model.radar.enabled": True, "augment.random_crop": False, "augment.scale": 0.0},
}
WEIGHTINGS = ("uniform", "dwa", "uncertainty", "gradnorm")
GROUPS = {"": ("hm", "reg", "wh"), "ddd": ("dep", "dim", "rot", "amodel_offset")}
PRESETS = (*RECIPES, *HEADS, "history", "padnet", *WEIGHTINGS, "grouped")


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    kinds = dict(recipe=RECIPES, task=("ddd", "pose"), variant=VARIANTS, weighting=WEIGHTINGS, grouping=["grouped"])
    recipe, task, variant, weighting, grouped = choose_presets(preset, **kinds)
    recipe = recipe or ("street" if task == "ddd" or variant == "fusion" else "quick")
    config.update_from_flattened_dict(RECIPES[recipe] | VARIANTS.get(variant, {}))
    config.model.heads = list(dict.fromkeys(config.model.heads + HEADS.get(task, []) + HEADS.get(variant, [])))
    config.weighting.name = weighting or "none"
    if grouped:
        present = (heads for name, heads in GROUPS.items() if name in ("", *config.model.heads))
        config.weighting.groups = ["+".join(f"loss_{head}" for head in heads) for heads in present]
    if (recipe, variant) == ("mot17", "history"):
        config.update_from_flattened_dict({"test.metric": "loss", "eval_epochs": 1.0})
    if (recipe, variant) == ("quick", "history"):
        # Given the prior heat map, so short a run copies it into that of the old objects, and false tracks never end.
        config.update_from_flattened_dict({"model.prior": False, "steps": 1500})
        config.model.history.update(frames=1, forget=0.8)
    return config.lock()
