"""SAM 2.1's way through a video at inference. Objects never see each other until their masks are laid together."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit

from jaxtrain.recipes.vos.family import FramePrompts, VideoSetup
from jaxtrain.recipes.vos.sam2.inference import Frame, Segmentation
from jaxtrain.recipes.vos.sam2.memory import ObjectMemory
from jaxtrain.recipes.vos.sam2.model import POINTER_REACH, Sam2
from jaxtrain.recipes.vos.sam2.segmenter import Segmenter
from jaxtrain.recipes.vos.sizes import resize_nearest
from jaxtrain.trees import Variables

_ACCELERATOR_BATCH = 8


@dataclass(frozen=True)
class TrackingSettings:
    """The config's `test` section, and the size of the network's input."""

    image_size: int
    extras: bool
    max_prompted_frames: int
    object_batch: int


class Sam2Tracker:
    """A `VideoTracker`. Its dicts are keyed by the objects' numbers."""

    def __init__(self, model: Sam2, settings: TrackingSettings, variables: Variables, setup: VideoSetup):
        self._settings = settings
        self._setup = setup
        self._segmenter = Segmenter(model, variables, settings.image_size, settings.extras and not setup.benchmark)
        # Batching gains nothing on a CPU, where one object at a time also needs less memory and compiles only once.
        self._batch_size = settings.object_batch or (1 if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH)
        self.memories: dict[int, ObjectMemory] = {}
        # These describe the latest frame.
        self.time = -1
        self.segmentations: dict[int, Segmentation] = {}
        self._frame: Frame | None = None
        self._prompted: set[int] = set()

    def track(self, frame: np.ndarray, prompts: FramePrompts | None) -> np.ndarray:
        self._remember_last_frame()
        self.time += 1
        self._frame = encoded = self._segmenter.encode(frame)
        masks = self._given_masks(prompts) if prompts else {}
        points = prompts.points if prompts else {}

        propagated = self._propagate(encoded, [number for number in self.memories if number not in masks])
        self.segmentations = {number: segmentation for number, (_, segmentation) in propagated.items()}
        for number, mask in masks.items():
            self.segmentations[number] = self._segmenter.from_mask(encoded, mask)
        for number, rows in points.items():
            conditioned, earlier = propagated.get(number, (None, None))
            self.segmentations[number] = self._segmenter.from_points(
                encoded, rows, self._setup.frame_size, conditioned, earlier.logits if earlier else None
            )
        self._prompted = {*masks, *points}

        labels = self._label_map([number for number in sorted(self.segmentations) if number not in masks])
        for number, mask in masks.items():
            labels[resize_nearest(mask, self._setup.output_size)] = number
        return labels

    def probabilities(self) -> Array | None:
        objects = expit([self._full_size_logits(number) for number in sorted(self.segmentations)])
        return jnp.asarray(np.concatenate([np.prod(1 - objects, axis=0, keepdims=True), objects]))

    def _given_masks(self, prompts: FramePrompts) -> dict[int, np.ndarray]:
        """On a benchmark each object gets only its first mask. An absent object gets an empty one."""
        masked = [number for number in prompts.masked if not (self._setup.benchmark and number in self.memories)]
        return {number: prompts.mask == number for number in (*masked, *prompts.absent)}

    def _propagate(self, frame: Frame, numbers: Sequence[int]) -> dict[int, tuple[Array, Segmentation]]:
        """Returns each object's conditioned map and segmentation."""
        results: dict[int, tuple[Array, Segmentation]] = {}
        for first in range(0, len(numbers), self._batch_size):
            batch = numbers[first : first + self._batch_size]
            memories = [self.memories[number].read(self.time) for number in batch]
            # Padding to a power of two keeps the number of compiled programs small.
            padded_size = min(self._batch_size, 1 << (len(batch) - 1).bit_length())
            memories += memories[-1:] * (padded_size - len(batch))
            results.update(zip(batch, self._segmenter.propagate(frame, memories), strict=False))
        return results

    def _remember_last_frame(self) -> None:
        """Entries are made only when another frame follows, so the last frame of a video costs none."""
        if self._frame is None:
            return
        reach = min(self._setup.frame_count or POINTER_REACH, POINTER_REACH)
        for number, segmentation in self.segmentations.items():
            is_prompted = number in self._prompted
            memory = self.memories.setdefault(number, ObjectMemory(self._settings.max_prompted_frames, reach))
            memory.add(self.time, self._segmenter.remember(self._frame, segmentation, is_prompted), is_prompted)

    def _full_size_logits(self, number: int) -> np.ndarray:
        [logits] = self._segmenter.without_holes(self.segmentations[number].logits)
        return cv2.resize(logits, self._setup.output_size[::-1], interpolation=cv2.INTER_LINEAR)

    def _label_map(self, numbers: Sequence[int]) -> np.ndarray:
        """Gives each pixel to the object with the largest logit above 0, and a tie to the earlier one."""
        labels = np.zeros(self._setup.output_size, np.uint8)
        largest = np.zeros(self._setup.output_size, np.float32)
        for number in numbers:
            logits = self._full_size_logits(number)
            labels[logits > largest] = number
            np.maximum(largest, logits, out=largest)
        return labels
