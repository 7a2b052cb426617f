"""Following objects through a video, one frame at a time."""

from collections import deque

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.images import object_ids
from jaxtrain.engine.task import Variables
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos import inference
from jaxtrain.recipes.vos.inference import Size, View
from jaxtrain.recipes.vos.memory import NEVER, Entry, Memory
from jaxtrain.recipes.vos.model import Segmenter

_FIRST_SLOTS = 8
_MULTI_SCALE_SHORT_EDGE = 624


class _Bank:
    """The memories of one group of objects in one view, for all blocks."""

    def __init__(self, entries: list[Entry], test: ConfigDict):
        self._limit = test.memory_frames
        slots = 1 if test.memory_gap >= NEVER else self._limit or _FIRST_SLOTS
        self._long = [Memory.of(entry, slots).long for entry in entries]
        self._short = deque([entries], maxlen=test.short_term_skip)
        self._filled = 1
        self._evictable: deque[int] = deque()  # The slots of predicted frames, oldest first.

    def memories(self) -> list[Memory]:
        filled = np.int32(self._filled)
        return [Memory(long, filled, short) for long, short in zip(self._long, self._short[0], strict=True)]  # type: ignore[arg-type]

    def add(self, entries: list[Entry], *, given: bool, long_term: bool) -> None:
        """A frame whose labels were `given` is never forgotten, even past the limit."""
        if given:
            self._short.clear()
        self._short.append(entries)
        full = 0 < self._limit <= self._filled
        if not given and (not long_term or (full and not self._evictable)):
            return
        slot = self._evictable.popleft() if full and self._evictable else self._filled
        if slot == self._long[0].key.shape[1]:
            self._long = [memory.grown(2 * slot).long for memory in self.memories()]
        self._long = inference.store(self._long, entries, slot)
        self._filled = max(self._filled, slot + 1)
        if not given:
            self._evictable.append(slot)


class Tracker:
    """Give it the frames of one video in order, each with a mask where objects appear or are corrected."""

    def __init__(self, model: Segmenter, variables: Variables, test: ConfigDict):
        self._model, self._variables, self._test = model, jax.device_put(variables), test
        self._banks: dict[int, list[_Bank]] = {}  # By view, then by group.
        self._since_stored = 0
        self._size: Size | None = None
        self.ids: list[int] = []  # The objects in order of appearance.
        self.probabilities: Array | None = None  # (channels, H, W): background, then `ids`, in the last frame.

    def track(self, frame: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """frame: RGB uint8 (H, W, 3); mask: uint8 (H, W), or None. Returns labels (H, W) in the masks' own ids."""
        size = self._checked_size(frame, mask)
        views = self._views(size)
        given = [] if mask is None else object_ids(mask)
        if not (self.ids or given):
            return np.zeros(size, np.uint8)
        features = [inference.encode(self._model, self._variables, _as_seen(frame, view)) for view in views]

        if self.ids:
            labels, own_labels, kept = self._predict(views, features, size)
        else:
            labels = np.zeros(size, np.uint8)
            own_labels = [labels] * len(views)
        if mask is not None and given:
            self.ids += [label for label in given if label not in self.ids]
            table = np.zeros(256, np.uint8)
            table[self.ids] = np.arange(1, len(self.ids) + 1)
            labels, *own_labels = (np.where(table[mask] > 0, table[mask], x) for x in (labels, *own_labels))
            self._refer(views, features, own_labels)
        else:
            self._remember(views, kept, own_labels)
        return np.array([0, *self.ids], np.uint8)[np.asarray(labels)]

    def _checked_size(self, frame: np.ndarray, mask: np.ndarray | None) -> Size:
        size = (frame.shape[0], frame.shape[1])
        self._size = self._size or size
        if size != self._size:
            raise UsageError(f"The frame's height and width are {size}, but the first frame's were {self._size}.")
        if mask is not None and mask.shape != size:
            raise UsageError(f"The mask's height and width are {mask.shape}, but its frame's are {size}.")
        return size

    def _views(self, size: Size) -> list[View]:
        test = self._test
        max_short = _MULTI_SCALE_SHORT_EDGE if len(test.scales) > 1 else 0
        sizes = (inference.input_size(size, self._model.aligned, x, test.max_size, max_short) for x in test.scales)
        return [View(size, mirrored) for size in sizes for mirrored in ((False, True) if test.flip else (False,))]

    def _predict(self, views: list[View], features: list, size: Size) -> tuple:
        """The labels that all views agree on, each view's own, and what each view's groups keep of the frame."""
        probabilities, own_labels, kept = [], [], []
        for index, view in enumerate(views):
            passes = [
                inference.propagate(self._model, self._variables, features[index], bank.memories())
                for bank in self._banks[index]
            ]
            shares, labels = inference.decide(self._model, view, size, [logits for logits, _ in passes], len(self.ids))
            probabilities.append(shares)
            own_labels.append(labels)
            kept.append([group_kept for _, group_kept in passes])
        if len(views) == 1:
            self.probabilities = probabilities[0]
            return own_labels[0], own_labels, kept
        self.probabilities = jnp.mean(jnp.stack(probabilities), axis=0)
        return self.probabilities.argmax(0), own_labels, kept

    def _refer(self, views: list[View], features: list, own_labels: list) -> None:
        self._since_stored = 0
        for index, view in enumerate(views):
            banks = self._banks.setdefault(index, [])
            for group in range(-(-len(self.ids) // self._model.max_objects)):
                labels = own_labels[index].astype(np.uint8)
                entries = inference.refer(self._model, view, self._variables, features[index].top, labels, group)
                if group < len(banks):
                    banks[group].add(entries, given=True, long_term=True)
                else:
                    banks.append(_Bank(entries, self._test))

    def _remember(self, views: list[View], kept: list, own_labels: list) -> None:
        self._since_stored = (self._since_stored + 1) % self._test.memory_gap
        for index, view in enumerate(views):
            for group, bank in enumerate(self._banks[index]):
                entries = inference.remember(
                    self._model, view, self._variables, kept[index][group], own_labels[index], group
                )
                bank.add(entries, given=False, long_term=self._since_stored == 0)


def _as_seen(frame: np.ndarray, view: View) -> np.ndarray:
    resized = cv2.resize(frame.astype(np.float32), view.size[::-1], interpolation=cv2.INTER_CUBIC)
    return cv2.flip(resized, 1) if view.mirrored else resized
