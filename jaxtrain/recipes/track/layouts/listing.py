"""Finding a split in whichever layout the data has, and matching it to a model."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.splits import share_of_training_split
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.track.heads import loss_weights
from jaxtrain.recipes.track.layouts import coco, crowdhuman, generated, kitti, mot
from jaxtrain.recipes.track.layouts.records import HALVES, Dataset

_LAYOUTS: tuple[Any, ...] = (mot, kitti, crowdhuman, coco)
_NEEDS = {"hps": "joints", "hm_hp": "joints", "dep": "depth", "dim": "size", "rot": "alpha", "amodel_offset": "centre"}
_NEEDS |= {"nuscenes_att": "attribute", "velocity": "velocity"}


def result_format(dataset: Dataset) -> Any:
    """The module that writes and reads the data set's results."""
    return {"mot": mot, "kitti": kitti, "kitti_object": kitti}.get(dataset.layout, coco)


def _locate(root: Path, split: str) -> tuple[Any, Path] | None:
    return next(((layout, found) for layout in _LAYOUTS if (found := layout.locate(root, split))), None)


def _training_split(data: ConfigDict, root: Path) -> str:
    return data.train_split or (HALVES[0] if _is_halved(root) else "train")


def _is_halved(root: Path) -> bool:
    return bool(_locate(root, HALVES[1])) and not _locate(root, "val")


def _evaluated_split(data: ConfigDict, root: Path) -> str:
    return HALVES[1] if _is_halved(root) and data.split == "val" else data.split


def scores_training_data(data: ConfigDict) -> bool:
    if not data.root:
        return data.split == "train"
    root = Path(data.root).expanduser()
    splits = {_training_split(data, root), _evaluated_split(data, root)}
    return len(splits) == 1 or ("train" in splits and not splits.isdisjoint(HALVES))


def list_split(config: ConfigDict, training: bool) -> Dataset:
    """Of data with no `val`, each video is cut in half if its layout allows, and otherwise a share is held out."""
    data = config.data
    if not data.root:
        return generated.read(config, "train" if training else data.split)
    if not (root := Path(data.root).expanduser()).is_dir():
        raise UsageError(f"There is no folder {root}.")
    train_split, evaluated = _training_split(data, root), _evaluated_split(data, root)
    is_divided = evaluated in ("val", train_split) and not (_is_halved(root) or _locate(root, "val"))
    split = train_split if training or is_divided else evaluated
    if not (located := _locate(root, split)):
        expected = "; ".join(layout.LAYOUT.format(split) for layout in _LAYOUTS)
        raise NothingToScore(f"{root} has no split {split!r}. It would be, in {expected}.")
    dataset = located[0].read(config, root, split, located[1], training)
    if not (videos := [video for video in dataset.videos if video.frames]):
        raise NothingToScore(f"The split {split!r} of {root} has no frames.")
    if is_divided:
        names = [os.path.relpath(str(video.frames[0].file), root) for video in videos]  # Ids may be renumbered.
        chosen = share_of_training_split(names, data, "train" if training else evaluated, examples=len(dataset.frames))
        videos = [videos[index] for index in chosen]
    return dataset._replace(videos=videos[: data.limit or None])


def with_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """Its labels become places among the model's classes: by name, unless both have only one."""
    known, names = [name.lower() for name in classes], [name.lower() for name in dataset.categories.values()]
    if len(names) == len(known) == 1 or names == known:
        return dataset._replace(labels=range(len(names)))
    if strange := [name for name in names if name not in known]:
        raise UsageError(f"{dataset.origin} has the class {strange[0]!r}, which is not in data.classes={classes}.")
    places = np.array([*map(known.index, names), -1])
    videos = [
        video._replace(
            frames=[x._replace(objects=x.objects.having(label=places[x.objects["label"]])) for x in video.frames]
        )
        for video in dataset.videos
    ]
    return dataset._replace(videos=videos, labels=places[:-1].tolist())


def require_sensors(config: ConfigDict, dataset: Dataset) -> None:
    frames = dataset.frames
    assumed = config.data.focal_length and not (config.model.radar.enabled or dataset.layout.startswith("kitti"))
    if "ddd" in config.model.heads and not assumed and (bare := next((x for x in frames if x.calib is None), None)):
        raise UsageError(f"The ddd heads need the camera's calibration, and {dataset.origin} has none for {bare}.")
    if config.model.radar.enabled and (bare := next((x for x in frames if x.radar is None), None)):
        raise UsageError(f"model.radar.enabled needs radar points, and {dataset.origin} has no radar_pc for {bare}.")


def require_labels(config: ConfigDict, dataset: Dataset) -> None:
    """Refuses a head that would have nothing to learn from."""
    require_sensors(config, dataset)
    tables, heads = [frame.objects for frame in dataset.frames], loss_weights(config)
    if all(objects["ignored"].all() for objects in tables):
        raise UsageError(f"{dataset.origin} has no objects to train on.")
    for head, column in _NEEDS.items():
        if head in heads and not any(_has(objects.get(column, np.zeros(0)), column) for objects in tables):
            raise UsageError(f"{dataset.origin} has no {column} labels for the {head} head. Change model.heads.")
    if "tracking" in heads and dataset.has_videos and all((objects["id"] < 0).all() for objects in tables):
        raise UsageError(f"{dataset.origin} has no track ids for the tracking head. Change model.heads.")


def _has(values: np.ndarray, column: str) -> bool:
    return bool(values.any() if column in ("joints", "attribute") else np.isfinite(values).any())
