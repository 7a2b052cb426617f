"""Following objects through a video, one frame at a time."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.loading import load_config, with_overrides
from jaxtrain.data.images import require_size
from jaxtrain.data.masks import VOID
from jaxtrain.engine.task import Variables
from jaxtrain.errors import UsageError
from jaxtrain.nn.resize import nearest
from jaxtrain.paths import as_path
from jaxtrain.recipes.vos.aot import inference
from jaxtrain.recipes.vos.aot.bank import Bank
from jaxtrain.recipes.vos.aot.blocks import Kept
from jaxtrain.recipes.vos.aot.inference import Size, View
from jaxtrain.recipes.vos.aot.model import OPTIONAL_TENSORS, Features, Segmenter
from jaxtrain.recipes.vos.checks import check_config
from jaxtrain.storage.run_folder import RunFolder
from jaxtrain.weights.selection import Weights

MAX_OBJECTS = 100
NEVER = 9999  # A gap of this or more keeps predicted frames out of the long-term memory, as in the original.
DEFAULT_MEMORY_FRAMES = 16
_MULTI_SCALE_SHORT_EDGE = 624


def output_size(size: tuple[int, ...], height: int) -> Size:
    return (height, math.ceil(height * size[1] / size[0])) if height else (size[0], size[1])


def at_height(image: np.ndarray, height: int) -> np.ndarray:
    """Labels or a frame at the given height; 0 keeps their own."""
    return nearest(image[None], output_size(image.shape, height))[0] if height else image  # type: ignore[arg-type, return-value]


def views_of(size: tuple[int, ...], test: ConfigDict, aligned: bool) -> list[View]:
    max_short = _MULTI_SCALE_SHORT_EDGE if len(test.scales) > 1 else 0
    enlarged = tuple(np.multiply(size[:2], max(1, test.min_size / min(size[:2]))).round())
    sizes = (inference.input_size(enlarged, aligned, x, test.max_size, max_short) for x in test.scales)
    return [View(size, mirrored) for size in sizes for mirrored in ((False, True) if test.flip else (False,))]


@dataclass
class _Stream:
    """One view of the video: its memories per group of objects, and what it made of the current frame."""

    view: View
    banks: list[Bank] = field(default_factory=list)
    features: Features = field(init=False)
    kept: list[list[Kept]] = field(init=False)
    logits: list[Array] = field(default_factory=list)
    labels: Any = field(init=False)


class Tracker:
    """Give it the frames of one video in order, with a mask wherever objects appear or need correcting.

    tracker = Tracker.load("runs/vos")
    for time, frame in enumerate(frames):
        labels = tracker.track(frame, first_mask if time == 0 else None)
    """

    def __init__(self, config: ConfigDict, variables: Variables, *, benchmark: bool = False, output_height: int = 0):
        """On a `benchmark` the memory has no limit unless the config sets one, and a later mask only adds pixels."""
        self._benchmark = benchmark
        self._model, self._variables, self._test = Segmenter.from_config(config), jax.device_put(variables), config.test
        default_limit = 0 if benchmark else DEFAULT_MEMORY_FRAMES
        self._limit = default_limit if config.test.memory_frames < 0 else config.test.memory_frames
        self._output_height = output_height
        self.reset()

    @classmethod
    def load(cls, weights: str | Path, config: str = "", overrides: Mapping[str, Any] | None = None) -> Self:
        """From a run or checkpoint folder, or from a weights file with its `config`, such as `vos:r50_deaotl`."""
        source = Weights(as_path(weights))
        settings = with_overrides(
            load_config(config) if config else RunFolder.of_weights(source.path).read_config(), overrides or {}
        )
        check_config(settings)
        shapes = jax.eval_shape(lambda: Segmenter.from_config(settings).random_variables(jax.random.key(0)))
        return cls(settings, source.load(shapes, OPTIONAL_TENSORS)[0])

    def reset(self) -> None:
        """Forgets the video, to start another."""
        self.ids: list[int] = []  # The objects in order of appearance.
        self._streams: list[_Stream] = []
        self._size: tuple[int, ...] = ()
        self._since_stored = self._predicted_objects = 0

    @property
    def probabilities(self) -> Array | None:
        """Of the latest prediction, before any mask was pasted in: (C, H, W) for background, `ids`, and then zeros."""
        size = output_size(self._size, self._output_height) if self._size else None
        views = [
            inference.probabilities(self._model, stream.view, size, stream.logits, self._predicted_objects)
            for stream in self._streams
            if stream.logits
        ]
        return jnp.stack(views).mean(0) if views else None

    def track(self, frame: np.ndarray, mask: np.ndarray | None = None, absent: Collection[int] = ()) -> np.ndarray:
        """The labels (H, W) of the next frame, RGB uint8 (H, W, 3), in the masks' own ids.

        A mask (H, W) of integers is the whole truth for the objects in it: they are there and nowhere else. Other
        objects keep their prediction, except the `absent` ones, which are not in this frame. 255 is void.
        """
        frame, mask = np.asarray(frame), None if mask is None else np.asarray(mask)
        given = self._checked_ids(frame, mask)
        for label in absent:
            if label in given or label not in self.ids:
                problem = "is in this frame's mask" if label in given else "has not been given yet"
                raise UsageError(f"Object {label} is said to be absent, but it {problem}.")
        if not self._streams:
            views = views_of(frame.shape, self._test, self._model.aligned)
            self._size, self._streams = frame.shape, [_Stream(view) for view in views]
        size = output_size(frame.shape, self._output_height)
        if not (self.ids or given):
            return np.zeros(size, np.uint8)
        for stream in self._streams:
            stream.features = inference.encode(self._model, self._variables, _as_seen(frame, stream.view))

        labels = self._predict(size) if self.ids else np.zeros(size, np.uint8)
        if given or len(absent):
            labels = self._refer(labels, np.zeros(frame.shape[:2], int) if mask is None else mask, given, absent)
        else:
            self._remember(size)
        return np.array([0, *self.ids], np.min_scalar_type(max(self.ids)))[np.asarray(labels)]

    def _checked_ids(self, frame: np.ndarray, mask: np.ndarray | None) -> list[int]:
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
            raise UsageError(f"A frame must be RGB uint8 (H, W, 3), not {frame.dtype} {frame.shape}.")
        require_size("The frame", *frame.shape[:2])
        if self._size and frame.shape != self._size:
            raise UsageError(f"The frame is {frame.shape}, but the video's first was {self._size}.")
        if mask is None:
            return []
        if mask.shape != frame.shape[:2] or mask.dtype.kind not in "biu" or mask.min() < 0:
            raise UsageError(f"The mask must be {frame.shape[:2]} ids from 0 up, not {mask.dtype} {mask.shape}.")
        ids = [int(label) for label in np.unique(mask) if label]
        # As in mask files, 255 is an object only where it is the first and stands alone.
        ids = ids if VOID in self.ids or (ids == [VOID] and not self.ids) else [label for label in ids if label != VOID]
        if (count := len({*self.ids, *ids})) > MAX_OBJECTS:
            raise UsageError(f"This mask makes {count} objects; the limit is {MAX_OBJECTS}.")
        return ids

    def _predict(self, size: Size) -> Array:
        """The labels of the views' mean probabilities."""
        model, self._predicted_objects = self._model, len(self.ids)
        for stream in self._streams:
            passes = [inference.propagate(model, self._variables, stream.features, x.memories()) for x in stream.banks]
            stream.logits, stream.kept = [logits for logits, _ in passes], [kept for _, kept in passes]
            stream.labels = inference.decide(model, (stream.view,), size, [stream.logits], len(self.ids))
        if len(self._streams) == 1:
            return self._streams[0].labels
        views, logits = zip(*((stream.view, stream.logits) for stream in self._streams), strict=True)
        return inference.decide(model, views, size, logits, len(self.ids))

    def _refer(self, predicted: Any, mask: np.ndarray, given: list[int], absent: Collection[int]) -> np.ndarray:
        """Corrects the prediction by the mask, and remembers the frame as a reference."""
        first = not self.ids
        self.ids += [label for label in given if label not in self.ids]
        numbers = np.zeros(mask.shape, np.uint8)
        for label in given:
            numbers[mask == label] = self.ids.index(label) + 1
        pasted = at_height(numbers, self._output_height)
        erased = {*absent, *(() if self._benchmark else given)}
        kept = np.array([0, *(0 if label in erased else number for number, label in enumerate(self.ids, 1))], np.uint8)

        def corrected(labels: Any) -> np.ndarray:
            return np.where(pasted > 0, pasted, kept[np.asarray(labels)])

        self._since_stored = 0
        slots = 1 if self._test.memory_gap >= NEVER else self._limit or DEFAULT_MEMORY_FRAMES
        for stream in self._streams:
            labels = numbers if first else corrected(stream.labels)
            for group in range(math.ceil(len(self.ids) / self._model.max_objects)):
                entries = inference.refer(self._model, stream.view, self._variables, stream.features.top, labels, group)
                if group < len(stream.banks):
                    stream.banks[group].add(entries, given=True, long_term=True)
                else:
                    stream.banks.append(Bank(entries, slots, self._limit, self._test.short_term_skip))
        return corrected(predicted)

    def _remember(self, size: Size) -> None:
        """Each view remembers its own prediction, not the mean's."""
        self._since_stored += 1
        long_term = self._test.memory_gap < NEVER and self._since_stored % self._test.memory_gap == 0
        for stream in self._streams:
            labels = stream.labels
            if self._test.use_prev_prob:
                labels = inference.probabilities_to_remember(
                    self._model, stream.view, size, stream.logits, len(self.ids)
                )
            for group, (bank, kept) in enumerate(zip(stream.banks, stream.kept, strict=True)):
                entries = inference.remember(self._model, stream.view, self._variables, kept, labels, group)
                bank.add(entries, given=False, long_term=long_term)


def _as_seen(frame: np.ndarray, view: View) -> np.ndarray:
    resized = cv2.resize(frame.astype(np.float32), view.size[::-1], interpolation=cv2.INTER_CUBIC)
    return cv2.flip(resized, 1) if view.mirrored else resized
