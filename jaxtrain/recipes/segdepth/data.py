"""Samples, and the two streams of them that a step takes."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict
from PIL import Image
from tqdm import tqdm

from jaxtrain.data.colour import jitter
from jaxtrain.data.masks import VOID
from jaxtrain.errors import UsageError, require_choice, some
from jaxtrain.recipes.segdepth.disparity import StoredDisparity
from jaxtrain.recipes.segdepth.layouts import Still, class_names, list_stills
from jaxtrain.recipes.segdepth.mixing import BY_DEPTH

log = logging.getLogger(__name__)
STREAMS = ("unlabelled", "labelled", "all", "video")


class Needs(NamedTuple):
    labels: bool
    neighbours: bool
    disparity: StoredDisparity | None


def resized(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((size[1], size[0]), Image.Resampling.LANCZOS))


def _camera(data: ConfigDict, lens: tuple[float, ...], shape: tuple[int, ...]) -> np.ndarray:
    """(3, 3) at `data.size`, for an image of that shape."""
    (fx, fy, cx, cy), (height, width) = lens or (data.focal, data.focal * shape[1] / shape[0], 0.5, 0.5), data.size
    return np.array([[fx * width, 0, cx * width - 0.5], [0, fy * height, cy * height - 0.5], [0, 0, 1]], np.float32)


def make_sample(
    config: ConfigDict, still: Still, needs: Needs, rng: np.random.Generator | None = None
) -> dict[str, Any]:
    """With `rng`, cropped, flipped and jittered. Images are uint8.

    image (H, W, 3)             as the networks get it
    labels (H, W), is_labelled  all VOID if it is not
    neighbours (2, H, W, 3)     the previous and the next frame, and for the depth loss their `plain_neighbours`, the
                                plain image's `pyramid` and the `camera` (3, 3)
    disparity (H, W)            the stored one
    """
    data, original = config.data, still.frame(0)
    image, camera = resized(original, data.size), _camera(data, still.lens, original.shape)
    (height, width), (top, left), flipped = data.size, (0, 0), False
    if rng:
        (height, width), flipped = data.crop, rng.random() < data.flip
        top, left = rng.integers(np.subtract(data.size, data.crop) + 1)
    camera[:2, 2] -= left, top
    camera[0, 2] = width - 1 - camera[0, 2] if flipped else camera[0, 2]
    colours = rng.spawn(1)[0] if rng and rng.random() < data.jitter else None

    def cut(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x[top : top + height, left : left + width][:, :: -1 if flipped else 1])

    def tinted(x: np.ndarray) -> np.ndarray:
        return jitter(x, deepcopy(colours), 0.2, 0.2, 0.2, 0.1) if colours else x

    sample: dict[str, Any] = {"image": tinted(cut(image))}
    if needs.labels:
        labels = still.labels() if still.labels else np.full(data.size, VOID, np.uint8)
        labels = cv2.resize(labels, data.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        sample |= {"labels": cut(labels), "is_labelled": np.array(bool(still.labels))}
    if needs.neighbours:
        plain = [cut(resized(still.frame(time), data.size)) for time in (-1, 1)]
        sizes = [(-(-height // 2**scale), -(-width // 2**scale)) for scale in range(config.loss.mono.scales)]
        sample |= {"neighbours": np.stack([*map(tinted, plain)]), "plain_neighbours": np.stack(plain), "camera": camera}
        sample["pyramid"] = [resized(cut(image), size) for size in sizes]
    return sample | ({"disparity": cut(needs.disparity(image))} if needs.disparity else {})


def require_sound_labels(data: ConfigDict, stills: Sequence[Still]) -> None:
    """Reads them all, so that a mistake shows before training."""
    if (own := class_names(data, required=False)) and own != list(data.classes):
        raise UsageError(f"data.root={data.root!r} has the classes {some(own, 30)}, not {some(data.classes, 30)}.")
    values = set[int]()
    for still in tqdm([x for x in stills if x.labels], "Checking labels", delay=5, disable=None):
        labels, size = still.labels(), still.frame(0).shape[:2]
        if not alike(labels.shape, size):
            found, expected = (f"{width}x{height}" for height, width in (labels.shape, size))
            raise UsageError(f"The mask of {still.name} has {found} pixels, and its image {expected}.")
        values.update(np.flatnonzero(np.bincount(labels.ravel())).tolist())
    if values == {0, VOID}:
        raise UsageError(
            f"The masks in {data.root} hold only 0 and {VOID}, which is ignored. Number the classes from 0."
        )


def cache_ahead(config: ConfigDict, stored: StoredDisparity | None, stills: Sequence[Still]) -> None:
    if stored and config.disparity.ahead:
        for still in tqdm(stills, "Disparities", delay=5, disable=None):
            stored(resized(still.frame(0), config.data.size))


def alike(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """One may be a smaller copy."""
    return abs(first[0] / first[1] * second[1] / second[0] - 1) < 0.01


def _with_chosen_labels(config: ConfigDict, stills: list[Still]) -> list[Still]:
    """The other labels are hidden."""
    data, names = config.data, [still.name for still in stills if still.labels]
    if data.labelled > len(names) and not data.labelled_list:
        raise UsageError(f"data.labelled={data.labelled}, but only {len(names)} training images have labels.")
    rng = np.random.default_rng(config.seed if data.labelled_seed < 0 else data.labelled_seed)
    chosen = {names[index] for index in rng.permutation(len(names))[: data.labelled or None]}
    if data.labelled_list:
        by_key = {str(index): name for index, name in enumerate(names)} | {name: name for name in names}
        for key in data.labelled_list:
            require_choice("image in data.labelled_list", str(key), by_key)
        chosen = {by_key[str(key)] for key in data.labelled_list}
    log.info("Using the labels of %d of %d labelled images.", len(chosen), len(names))
    return [still if still.name in chosen else still._replace(labels=None) for still in stills]


def _usable(config: ConfigDict, stills: list[Still], needs: Needs, what: str) -> list[Still]:
    if not stills:
        raise UsageError(
            f"data.root={config.data.root!r} with data.labelled={config.data.labelled} leaves no {what}. "
            "data.labelled=N hides all other labels, and mix.stream=all mixes the labelled images too."
        )
    lacking = [still.name for still in stills if needs.neighbours and not still.has_neighbours]
    if len(lacking) == len(stills):
        raise UsageError(
            f"Depth is learned from neighbouring frames, and the {what} in {config.data.root} have none. "
            "Give video, or choose a method without loss.weights.mono."
        )
    if lacking:
        log.warning("These %s have no neighbouring frames, and are passed over: %s.", what, some(lacking))
    stills = [still for still in stills if still.has_neighbours or not needs.neighbours]
    cache_ahead(config, needs.disparity, stills)
    return stills


def _mixes_by_stored(config: ConfigDict) -> bool:
    return config.mix.mask in BY_DEPTH and not config.mix.online_depth


def needs_stored_disparity(config: ConfigDict) -> bool:
    return _mixes_by_stored(config) or bool(config.loss.weights.pseudo_depth)


class Streams:
    """An entry is of the `first` stream: the labelled images, or all where no labels are learned.

    With a mean teacher, it comes with a random one of the `second`.
    """

    def __init__(self, config: ConfigDict):
        self._config, weights, mix = config, config.loss.weights, config.mix
        stored = StoredDisparity(config) if needs_stored_disparity(config) else None
        stills = list_stills(config.data, "train")
        stills = (
            _with_chosen_labels(config, stills) if weights.segmentation else [x._replace(labels=None) for x in stills]
        )
        if weights.segmentation:
            require_sound_labels(config.data, stills)
        labelled = [still for still in stills if still.labels]
        # Labelled photographs beside unlabelled video leave depth to the second stream.
        neighbours = bool(weights.mono) and (not mix.online_depth or any(still.has_neighbours for still in labelled))
        self._needs = [Needs(bool(weights.segmentation), neighbours, stored if weights.pseudo_depth else None)]
        first, what = (labelled, "labelled images") if weights.segmentation else (stills, "images")
        self._streams = [_usable(config, first, self._needs[0], what)]
        if weights.consistency:
            second = {
                "labelled": labelled,
                "all": stills,
                "unlabelled": [still for still in stills if not still.labels],
            }
            chosen = second[mix.stream] if mix.stream in second else _video_frames(config.data)
            self._needs.append(Needs(mix.true_labels, mix.online_depth, stored if _mixes_by_stored(config) else None))
            self._streams.append(_usable(config, chosen, self._needs[1], f"images for mix.stream={mix.stream}"))

    def __len__(self) -> int:
        return len(self._streams[0])

    def name(self, entry: int) -> str:
        return self._streams[0][entry].name

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        stills = [self._streams[0][entry], *(stream[rng.integers(len(stream))] for stream in self._streams[1:])]
        samples = [make_sample(self._config, *pair, rng) for pair in zip(stills, self._needs, strict=True)]
        return dict(zip(("first", "second"), samples, strict=False))


def _video_frames(data: ConfigDict) -> list[Still]:
    return [still for still in list_stills(data, "train", every_frame=True) if still.has_neighbours]
