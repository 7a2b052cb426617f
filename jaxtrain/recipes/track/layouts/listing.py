"""Finding a split in whichever layout the data has, and checking that it suits the model.

A layout is a module with a description `LAYOUT`, and the functions `locate` and `read`.
"""

import os
from pathlib import Path
from types import ModuleType

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.splits import holdout_split_indices
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.track.heads import head_weights
from jaxtrain.recipes.track.layouts import coco, crowdhuman, generated, kitti, mot
from jaxtrain.recipes.track.layouts.records import HALF_SPLITS, TRAIN_HALF, VAL_HALF, Dataset, Frame
from jaxtrain.recipes.track.objects import Objects

_LAYOUTS = (mot, kitti, crowdhuman, coco)
_RESULT_LAYOUTS = {"mot": mot, "kitti": kitti, "kitti_object": kitti}
# The column of `Objects` that each optional head learns from.
_LABEL_COLUMN_BY_HEAD = {
    "hps": "joints",
    "hm_hp": "joints",
    "dep": "depth",
    "dim": "size",
    "rot": "alpha",
    "amodel_offset": "centre",
    "nuscenes_att": "attribute",
    "velocity": "velocity",
}


def result_layout(dataset: Dataset) -> ModuleType:
    """Returns the module whose `write_results` and `read_results` handle the data set's result files."""
    return _RESULT_LAYOUTS.get(dataset.layout, coco)


def list_split(config: ConfigDict, training: bool) -> Dataset:
    """Lists the training split, or else `data.split`.

    If the data has no `val`, each video is cut in half where the layout allows it. Otherwise `data.val_share` of the
    videos are held out.
    """
    data = config.data
    if not data.root:
        return generated.generate_split(config, "train" if training else data.split)
    root = Path(data.root).expanduser()
    if not root.is_dir():
        raise UsageError(f"There is no folder {root}.")

    train_split = _training_split(data, root)
    eval_split = _evaluation_split(data, root)
    holds_out_videos = eval_split in ("val", train_split) and not (_uses_halves(root) or _locate(root, "val"))
    split = train_split if training or holds_out_videos else eval_split
    dataset = _read_split(config, root, split, training)
    videos = [video for video in dataset.videos if video.frames]
    if not videos:
        raise NothingToScore(f"The split {split!r} of {root} has no frames.")
    if holds_out_videos:
        # Videos are identified by their first file, since an export of the same data may renumber their ids.
        names = [os.path.relpath(str(video.frames[0].file), root) for video in videos]
        part = "train" if training else eval_split
        videos = [videos[index] for index in holdout_split_indices(names, data, part, examples=len(dataset.frames))]
    return dataset._replace(videos=videos[: data.limit or None])


def evaluates_on_training_data(data: ConfigDict) -> bool:
    """Returns whether the evaluated split overlaps the training split."""
    if not data.root:
        return data.split == "train"
    root = Path(data.root).expanduser()
    splits = {_training_split(data, root), _evaluation_split(data, root)}
    is_same_split = len(splits) == 1
    is_whole_and_half = "train" in splits and not splits.isdisjoint(HALF_SPLITS)
    return is_same_split or is_whole_and_half


def _locate(root: Path, split: str) -> tuple[ModuleType, Path] | None:
    """Returns the first layout in which the split exists, with the path that its `read` takes."""
    for layout in _LAYOUTS:
        path = layout.locate(root, split)
        if path:
            return layout, path
    return None


def _read_split(config: ConfigDict, root: Path, split: str, training: bool) -> Dataset:
    located = _locate(root, split)
    if not located:
        expected = "; ".join(layout.LAYOUT.format(split) for layout in _LAYOUTS)
        raise NothingToScore(f"{root} has no split {split!r}. The known layouts are {expected}.")
    layout, path = located
    return layout.read(config, root, split, path, training)


def _uses_halves(root: Path) -> bool:
    """Returns whether the halves of the training videos stand in for a missing `val`."""
    return bool(_locate(root, VAL_HALF)) and not _locate(root, "val")


def _training_split(data: ConfigDict, root: Path) -> str:
    if data.train_split:
        return data.train_split
    return TRAIN_HALF if _uses_halves(root) else "train"


def _evaluation_split(data: ConfigDict, root: Path) -> str:
    return VAL_HALF if _uses_halves(root) and data.split == "val" else data.split


def with_model_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """Returns the data set with labels that index `classes`. Names must match, unless both sides have only one."""
    model_names = [name.lower() for name in classes]
    data_names = [name.lower() for name in dataset.categories.values()]
    if len(data_names) == len(model_names) == 1 or data_names == model_names:
        return dataset._replace(labels=range(len(data_names)))
    for name in data_names:
        if name not in model_names:
            raise UsageError(f"{dataset.origin} has the class {name!r}, which is not in data.classes={classes}.")
    labels = [model_names.index(name) for name in data_names]
    new_labels = np.array([*labels, -1])  # The last entry keeps the label -1 as it is.

    def relabel(frame: Frame) -> Frame:
        return frame._replace(objects=frame.objects.with_columns(label=new_labels[frame.objects["label"]]))

    videos = [video._replace(frames=[relabel(frame) for frame in video.frames]) for video in dataset.videos]
    return dataset._replace(videos=videos, labels=labels)


def require_sensors(config: ConfigDict, dataset: Dataset) -> None:
    """Refuses data that lacks the calibration or the radar points that the model needs."""
    uses_radar = config.model.radar.enabled
    may_assume_camera = config.data.focal_length and not (uses_radar or dataset.layout.startswith("kitti"))
    if "ddd" in config.model.heads and not may_assume_camera:
        for frame in dataset.frames:
            if frame.calib is None:
                raise UsageError(
                    f"The ddd heads need the camera's calibration, and {dataset.origin} has none for {frame}."
                )
    if uses_radar:
        for frame in dataset.frames:
            if frame.radar is None:
                raise UsageError(
                    f"model.radar.enabled needs radar points, and {dataset.origin} has no radar_pc for {frame}."
                )


def require_labels(config: ConfigDict, dataset: Dataset) -> None:
    """Refuses data in which some head would have nothing to learn from."""
    require_sensors(config, dataset)
    heads = head_weights(config)
    ground_truth = [frame.objects for frame in dataset.frames]
    if all(objects["ignored"].all() for objects in ground_truth):
        raise UsageError(f"{dataset.origin} has no objects to train on.")
    for head, column in _LABEL_COLUMN_BY_HEAD.items():
        if head in heads and not any(_has_labels(objects, column) for objects in ground_truth):
            raise UsageError(f"{dataset.origin} has no {column} labels for the {head} head. Change model.heads.")
    if "tracking" in heads and dataset.has_videos and all((objects["id"] < 0).all() for objects in ground_truth):
        raise UsageError(f"{dataset.origin} has no track ids for the tracking head. Change model.heads.")


def _has_labels(objects: Objects, column: str) -> bool:
    if column not in objects:
        return False
    if column in ("joints", "attribute"):  # These mark an unknown value by 0, and the others by NaN.
        return bool(objects[column].any())
    return bool(np.isfinite(objects[column]).any())
