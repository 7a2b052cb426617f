"""AOT's and DeAOT's way through a video at inference."""

import math
from dataclasses import dataclass, field

import cv2
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.recipes.vos.aot import inference
from jaxtrain.recipes.vos.aot.bank import MemoryBank
from jaxtrain.recipes.vos.aot.blocks import PendingEntry
from jaxtrain.recipes.vos.aot.inference import View
from jaxtrain.recipes.vos.aot.model import Features, Segmenter
from jaxtrain.recipes.vos.aot.zoom import ZoomingTracker
from jaxtrain.recipes.vos.family import FramePrompts, VideoSetup, VideoTracker
from jaxtrain.recipes.vos.sizes import Size, resize_nearest
from jaxtrain.trees import Variables

NEVER = 9999  # A gap of this or more keeps predicted frames out of the long-term memory, as in the original.
DEFAULT_MEMORY_FRAMES = 16
_MULTI_SCALE_SHORT_EDGE = 624


@dataclass(frozen=True)
class TrackingSettings:
    """The config's `test` section."""

    scales: tuple[float, ...]
    flip: bool
    min_size: int
    max_size: int
    max_zoom: float
    background_bias: float
    memory_gap: int
    memory_frames: int
    short_term_skip: int
    use_prev_prob: bool

    def views(self, frame_size: tuple[int, ...], aligned: bool) -> list[View]:
        """Returns one view for each scale and flip of test-time augmentation."""
        max_short = _MULTI_SCALE_SHORT_EDGE if len(self.scales) > 1 else 0
        enlarged = tuple(np.multiply(frame_size, max(1, self.min_size / min(frame_size))).round())
        sizes = (inference.input_size(enlarged, aligned, scale, self.max_size, max_short) for scale in self.scales)
        return [View(size, mirrored) for size in sizes for mirrored in ((False, True) if self.flip else (False,))]


@dataclass
class _ViewState:
    """One view's memory for each group of objects, and what it made of the current frame."""

    view: View
    banks: list[MemoryBank] = field(default_factory=list)
    logits: list[Array] = field(default_factory=list)
    features: Features = field(init=False)
    kept: list[list[PendingEntry]] = field(init=False)
    labels: Array = field(init=False)


class AotTracker:
    """A `VideoTracker`. Objects are tracked in groups of `model.max_objects`."""

    def __init__(self, model: Segmenter, settings: TrackingSettings, variables: Variables, setup: VideoSetup):
        self._model, self._settings, self._variables = model, settings, variables
        self._size: Size = setup.output_size
        self._masks_only_add = setup.benchmark
        self._memory_limit = settings.memory_frames
        if settings.memory_frames < 0:
            self._memory_limit = 0 if setup.benchmark else DEFAULT_MEMORY_FRAMES
        self._states = [_ViewState(view) for view in settings.views(setup.frame_size, model.aligned)]
        self._object_count = 0
        self._predicted_object_count = 0
        self._frames_since_reference = 0

    def track(self, frame: np.ndarray, prompts: FramePrompts | None) -> np.ndarray | Array:
        for state in self._states:
            state.features = inference.encode(self._model, self._variables, _network_input(frame, state.view))
        predicted = self._predict() if self._object_count else np.zeros(self._size, np.uint8)
        if prompts is None:
            self._remember_prediction()
            return predicted
        self._remember_reference(prompts)
        return self._corrected(predicted, prompts)

    def probabilities(self) -> Array | None:
        of_views = [
            inference.probabilities(self._model, state.view, self._size, state.logits, self._predicted_object_count)
            for state in self._states
            if state.logits
        ]
        return jnp.stack(of_views).mean(0) if of_views else None

    def _predict(self) -> Array:
        """Returns the labels of the views' mean probabilities."""
        model, count, bias = self._model, self._object_count, self._settings.background_bias
        self._predicted_object_count = count
        for state in self._states:
            passes = [
                inference.propagate(model, self._variables, state.features, x.memories(), bias) for x in state.banks
            ]
            state.logits = [logits for logits, _ in passes]
            state.kept = [kept for _, kept in passes]
            state.labels = inference.predict_labels(model, (state.view,), self._size, [state.logits], count)
        if len(self._states) == 1:
            return self._states[0].labels
        views = tuple(state.view for state in self._states)
        return inference.predict_labels(model, views, self._size, [state.logits for state in self._states], count)

    def _corrected(self, predicted: np.ndarray | Array, prompts: FramePrompts) -> np.ndarray:
        renumbering = np.arange(prompts.object_count + 1, dtype=np.uint8)
        renumbering[[*prompts.absent, *(() if self._masks_only_add else prompts.masked)]] = 0
        mask = resize_nearest(prompts.mask, self._size)
        return np.where(mask > 0, mask, renumbering[np.asarray(predicted)])

    def _remember_reference(self, prompts: FramePrompts) -> None:
        """Stores a prompted frame, which is never forgotten."""
        is_first = self._object_count == 0
        self._object_count, self._frames_since_reference = prompts.object_count, 0
        slots = 1 if self._settings.memory_gap >= NEVER else self._memory_limit or DEFAULT_MEMORY_FRAMES
        for state in self._states:
            labels = prompts.mask if is_first else self._corrected(state.labels, prompts)
            for group in range(math.ceil(self._object_count / self._model.max_objects)):
                entries = inference.make_reference_entries(
                    self._model, self._variables, state.features.top, inference.in_view(labels, state.view), group
                )
                if group < len(state.banks):
                    state.banks[group].add(entries, given=True, long_term=True)
                else:
                    state.banks.append(MemoryBank(entries, slots, self._memory_limit, self._settings.short_term_skip))

    def _remember_prediction(self) -> None:
        """Each view remembers its own prediction, not that of the views' mean."""
        model, gap = self._model, self._settings.memory_gap
        self._frames_since_reference += 1
        long_term = gap < NEVER and self._frames_since_reference % gap == 0
        for state in self._states:
            if self._settings.use_prev_prob:
                labels = inference.memory_probabilities(model, state.view, self._size, state.logits, self._object_count)
            else:
                labels = inference.in_view(np.asarray(state.labels), state.view)
            for group, (bank, kept) in enumerate(zip(state.banks, state.kept, strict=True)):
                entries = inference.make_propagated_entries(model, self._variables, kept, labels, group)
                bank.add(entries, given=False, long_term=long_term)


def start_video(model: Segmenter, settings: TrackingSettings, variables: Variables, setup: VideoSetup) -> VideoTracker:
    tracker = AotTracker(model, settings, variables, setup)
    return ZoomingTracker(tracker, settings.max_zoom) if settings.max_zoom > 1 else tracker


def _network_input(frame: np.ndarray, view: View) -> np.ndarray:
    resized = cv2.resize(frame.astype(np.float32), view.size[::-1], interpolation=cv2.INTER_CUBIC)
    return cv2.flip(resized, 1) if view.mirrored else resized
