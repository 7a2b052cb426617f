"""The public tracker: a user's object ids, prompts and checks, in front of any model family."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.images import require_max_area
from jaxtrain.data.masks import VOID
from jaxtrain.engine.initialize import build_for_weights, choose_model, load_for_inference
from jaxtrain.engine.step.precision import matmul_precision
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.families import load_family
from jaxtrain.recipes.vos.family import MAX_OBJECTS, Family, FramePrompts, Proposal, VideoSetup, VideoTracker
from jaxtrain.recipes.vos.points import Box, Point, checked_points
from jaxtrain.recipes.vos.sizes import output_size
from jaxtrain.runtime import releasing_compiler_memory
from jaxtrain.trees import Variables


class Tracker:
    """Follows objects through a video, one frame at a time, in bounded memory.

    Give it the frames in order, with a mask, a box or clicks wherever objects appear or need correcting::

        tracker = jaxtrain.Tracker.load(config="vos:sam2_tiny")
        for time, frame in enumerate(frames):
            labels = tracker.track(frame, points={1: [(420, 260)]} if time == 0 else {})

    Args:
      config: a VOS config.
      variables: the weights of its model.
      benchmark: whether to follow the published protocol. The memory then has no limit unless the config sets one,
        and a later mask only adds pixels to its objects.
      output_height: the height of the returned labels, or 0 for that of the frames.
      family: the config's model family, if it is built already.

    Attributes:
      ids: the objects' ids, in their order of appearance.
      takes_points: whether the model itself reads boxes and clicks. Otherwise the config's `prompter` makes a mask.
    """

    def __init__(
        self,
        config: ConfigDict,
        variables: Variables,
        *,
        benchmark: bool = False,
        output_height: int = 0,
        family: Family | None = None,
    ):
        self._config = config
        self._family = family or load_family(config)
        self.takes_points = self._family.takes_points
        self._variables = jax.device_put(variables)
        self._benchmark, self._output_height = benchmark, output_height
        self.reset()

    @classmethod
    def load(
        cls,
        weights: str | Path = "",
        config: str = "",
        overrides: Mapping[str, Any] | None = None,
        *,
        allow_code: bool = False,
    ) -> Self:
        """Loads a trained model, with the task and the extensions that its config names.

        Args:
          weights: a run folder, a checkpoint folder or a weights file. Without any, the config's published weights.
          config: a config with presets, such as `vos:r50_deaotl`. A run folder has its own.
          overrides: settings by dotted key, such as `{"test.flip": True}`.
          allow_code: whether to run code that the run's config names and that you have not used before.
        """
        settings, source = choose_model(weights, config, overrides or {}, allow_code)
        task, settings = build_for_weights(settings, source)
        return cls(settings, load_for_inference(task, source)[0])

    def reset(self, frame_count: int = 0) -> None:
        """Forgets the video, to start another. SAM 2.1 treats one of fewer than 16 frames a little differently."""
        self._frame_count = frame_count
        self.ids: list[int] = []
        self._frame_shape: tuple[int, ...] = ()
        self._video: VideoTracker | None = None

    @property
    def probabilities(self) -> Array | None:
        """The latest prediction before any mask corrected it: (C, H, W) for background, `ids`, and then zeros."""
        return self._video.probabilities() if self._video else None

    def track(
        self,
        frame: np.ndarray,
        mask: np.ndarray | None = None,
        absent: Collection[int] = (),
        *,
        boxes: Mapping[int, Box] = {},
        points: Mapping[int, Sequence[Point]] = {},
        negative_points: Mapping[int, Sequence[Point]] = {},
    ) -> np.ndarray:
        """Labels the next frame.

        Args:
          frame: RGB uint8 (H, W, 3).
          mask: integer ids (H, W), where 0 is background and 255 void. It is the whole truth for the objects in it:
            they are there and nowhere else. Other objects keep their prediction.
          absent: the ids of objects that are not in this frame.
          boxes: by id, the object's left, top, right and bottom edge in the frame's pixels.
          points: by id, clicks (x, y) on the object.
          negative_points: by id, clicks on what is not the object.

        Returns:
          The labels (H, W), in the prompts' own ids.
        """
        frame = np.asarray(frame)
        self._check_frame(frame)
        clicked = {
            label: checked_points(
                label,
                boxes.get(label),
                points.get(label, ()),
                negative_points.get(label, ()),
                (frame.shape[0], frame.shape[1]),
                stands_alone=label not in self.ids or not self.takes_points,
            )
            for label in sorted({*boxes, *points, *negative_points})
        }
        clicked = {label: rows for label, rows in clicked.items() if len(rows)}
        prompts = self._prompts(frame, None if mask is None else np.asarray(mask), absent, clicked)
        self._frame_shape = frame.shape
        size = output_size(frame.shape, self._output_height)
        if not self.ids:
            return np.zeros(size, np.uint8)
        id_of_number = np.array([0, *self.ids], np.min_scalar_type(max(self.ids)))
        with releasing_compiler_memory(), self._precision():
            if self._video is None:
                setup = VideoSetup((frame.shape[0], frame.shape[1]), size, self._benchmark, self._frame_count)
                self._video = self._family.start_video(self._variables, setup)
            return id_of_number[np.asarray(self._video.track(frame, prompts))]

    def propose_objects(self, frame: np.ndarray) -> list[Proposal]:
        """Returns the regions of an RGB uint8 frame (H, W, 3) that may be objects. They may overlap."""
        finder = self if self._family.propose_objects else self._prompter
        if finder._family.propose_objects is None:
            raise UsageError(f"prompter.config={self._config.prompter.config} finds no objects. Use vos:sam2_tiny.")
        with finder._precision():
            return finder._family.propose_objects(finder._variables, frame)

    def _precision(self) -> AbstractContextManager:
        return jax.default_matmul_precision(matmul_precision(self._config.precision))

    def _check_frame(self, frame: np.ndarray) -> None:
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
            raise UsageError(f"A frame must be RGB uint8 (H, W, 3), not {frame.dtype} {frame.shape}.")
        require_max_area("The frame", *frame.shape[:2])
        if self._frame_shape and frame.shape != self._frame_shape:
            raise UsageError(f"The frame is {frame.shape}, but the video's first was {self._frame_shape}.")

    def _prompts(
        self, frame: np.ndarray, mask: np.ndarray | None, absent: Collection[int], clicked: Mapping[int, np.ndarray]
    ) -> FramePrompts | None:
        """Checks what was said about a frame, adds its new objects to `ids`, and turns ids into numbers."""
        masked = [] if mask is None else self._ids_in(mask, frame.shape[:2])
        self._check_ids(masked, absent, clicked)
        if not (masked or len(absent) or clicked):
            return None
        ids = [*self.ids, *(label for label in (*masked, *clicked) if label not in self.ids)]
        number_of = {label: number for number, label in enumerate(ids, 1)}
        points = {number_of[label]: rows for label, rows in clicked.items()}
        numbers = np.zeros(frame.shape[:2], np.uint8)
        if points and not self.takes_points:
            numbers, points = self._prompter._segment(frame, points), {}
        for label in masked:
            numbers[mask == label] = number_of[label]
        self.ids = ids
        with_mask = [number_of[label] for label in (*masked, *clicked) if number_of[label] not in points]
        return FramePrompts(len(ids), numbers, with_mask, [number_of[label] for label in absent], points)

    def _check_ids(self, masked: Collection[int], absent: Collection[int], clicked: Collection[int]) -> None:
        for label in clicked:
            if not (isinstance(label, int | np.integer) and label > 0):
                raise UsageError(f"An object's id must be a whole number from 1 up, not {label!r}.")
            if label in masked or label in absent:
                raise UsageError(f"Object {label} has a box or clicks, and also a mask or is absent. Keep one.")
        for label in absent:
            if label in masked or label not in self.ids:
                problem = "is in this frame's mask" if label in masked else "has not been given yet"
                raise UsageError(f"Object {label} is said to be absent, but it {problem}.")
        if (count := len({*self.ids, *masked, *clicked})) > MAX_OBJECTS:
            raise UsageError(f"This frame makes {count} objects; the limit is {MAX_OBJECTS}.")

    @cached_property
    def _prompter(self) -> "Tracker":
        """The model that turns boxes and clicks into masks, for a family that takes only masks."""
        settings = self._config.prompter
        try:
            prompter = Tracker.load(settings.weights, settings.config)
        except UsageError as error:
            reason = str(error).replace("model.pretrained=FILE", "prompter.weights=FILE")
            raise UsageError(f"Boxes and clicks need prompter.config={settings.config}. {reason}") from error
        if not prompter.takes_points:
            raise UsageError(f"prompter.config={settings.config} takes no clicks. Name a model such as vos:sam2_tiny.")
        return prompter

    def _segment(self, frame: np.ndarray, points: Mapping[int, np.ndarray]) -> np.ndarray:
        """Returns the objects' numbers (H, W) in a single frame, from their points."""
        size = frame.shape[0], frame.shape[1]
        with self._precision():
            video = self._family.start_video(self._variables, VideoSetup(size, size, benchmark=False))
            return np.array(video.track(frame, FramePrompts(max(points), np.zeros(size, np.uint8), (), (), points)))

    def _ids_in(self, mask: np.ndarray, size: tuple[int, ...]) -> list[int]:
        if mask.shape != size or mask.dtype.kind not in "biu" or mask.min() < 0:
            raise UsageError(f"The mask must be {size} ids from 0 up, not {mask.dtype} {mask.shape}.")
        ids = [int(label) for label in np.unique(mask) if label]
        # As in mask files, 255 is an object only where it is the first and stands alone.
        void_is_object = VOID in self.ids or (ids == [VOID] and not self.ids)
        return [label for label in ids if label != VOID or void_is_object]
