"""The public tracker: a user's object ids, prompts and checks, in front of any model family."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.loading import load_config, with_overrides
from jaxtrain.data.images import require_max_area
from jaxtrain.data.masks import VOID
from jaxtrain.engine.initialize import build_for_weights, load_variables
from jaxtrain.errors import UsageError
from jaxtrain.paths import as_path
from jaxtrain.recipes.vos.families import load_family
from jaxtrain.recipes.vos.family import Family, FramePrompts, VideoSetup, VideoTracker
from jaxtrain.recipes.vos.sizes import output_size
from jaxtrain.storage import trust
from jaxtrain.storage.run_folder import RunFolder
from jaxtrain.trees import Variables
from jaxtrain.weights.selection import Weights

MAX_OBJECTS = 100


class Tracker:
    """Follows objects through a video, one frame at a time, in bounded memory.

    Give it the frames in order, with a mask wherever objects appear or need correcting::

        tracker = jaxtrain.Tracker.load("runs/vos")
        for time, frame in enumerate(frames):
            labels = tracker.track(frame, first_mask if time == 0 else None)

    Args:
      config: a VOS config.
      variables: the weights of its model.
      benchmark: whether to follow the published protocol. The memory then has no limit unless the config sets one,
        and a later mask only adds pixels to its objects.
      output_height: the height of the returned labels, or 0 for that of the frames.
      family: the config's model family, if it is built already.

    Attributes:
      ids: the objects' ids, in their order of appearance.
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
        self._family = family or load_family(config)
        self._variables = jax.device_put(variables)
        self._benchmark, self._output_height = benchmark, output_height
        self.reset()

    @classmethod
    def load(
        cls,
        weights: str | Path,
        config: str = "",
        overrides: Mapping[str, Any] | None = None,
        *,
        allow_code: bool = False,
    ) -> Self:
        """Loads a trained model, with the task and the extensions that its config names.

        Args:
          weights: a run folder, a checkpoint folder or a weights file.
          config: a config with presets, such as `vos:r50_deaotl`. A run folder has its own.
          overrides: settings by dotted key, such as `{"test.flip": True}`.
          allow_code: whether to run code that the run's config names and that you have not used before.
        """
        source, overrides = Weights(as_path(weights)), overrides or {}
        if config:
            settings = load_config(config, overrides)
        else:
            run = RunFolder.of_weights(source.path)
            settings = with_overrides(run.read_config(), overrides)
            trust.check_code(settings, run.path, named_by_user=overrides, agreed=allow_code)
        task, settings = build_for_weights(settings, source)
        return cls(settings, load_variables(task, source)[0])

    def reset(self) -> None:
        """Forgets the video, to start another."""
        self.ids: list[int] = []
        self._frame_shape: tuple[int, ...] = ()
        self._video: VideoTracker | None = None

    @property
    def probabilities(self) -> Array | None:
        """The latest prediction before any mask corrected it: (C, H, W) for background, `ids`, and then zeros."""
        return self._video.probabilities() if self._video else None

    def track(self, frame: np.ndarray, mask: np.ndarray | None = None, absent: Collection[int] = ()) -> np.ndarray:
        """Labels the next frame.

        Args:
          frame: RGB uint8 (H, W, 3).
          mask: integer ids (H, W), where 0 is background and 255 void. It is the whole truth for the objects in it:
            they are there and nowhere else. Other objects keep their prediction.
          absent: the ids of objects that are not in this frame.

        Returns:
          The labels (H, W), in the masks' own ids.
        """
        frame = np.asarray(frame)
        self._check_frame(frame)
        prompts = self._prompts(frame, None if mask is None else np.asarray(mask), absent)
        self._frame_shape = frame.shape
        size = output_size(frame.shape, self._output_height)
        if not self.ids:
            return np.zeros(size, np.uint8)
        if self._video is None:
            setup = VideoSetup((frame.shape[0], frame.shape[1]), size, self._benchmark)
            self._video = self._family.start_video(self._variables, setup)
        id_of_number = np.array([0, *self.ids], np.min_scalar_type(max(self.ids)))
        return id_of_number[np.asarray(self._video.track(frame, prompts))]

    def _check_frame(self, frame: np.ndarray) -> None:
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
            raise UsageError(f"A frame must be RGB uint8 (H, W, 3), not {frame.dtype} {frame.shape}.")
        require_max_area("The frame", *frame.shape[:2])
        if self._frame_shape and frame.shape != self._frame_shape:
            raise UsageError(f"The frame is {frame.shape}, but the video's first was {self._frame_shape}.")

    def _prompts(self, frame: np.ndarray, mask: np.ndarray | None, absent: Collection[int]) -> FramePrompts | None:
        """Checks what was said about a frame, adds its new objects to `ids`, and turns ids into numbers."""
        masked = [] if mask is None else self._ids_in(mask, frame.shape[:2])
        for label in absent:
            if label in masked or label not in self.ids:
                problem = "is in this frame's mask" if label in masked else "has not been given yet"
                raise UsageError(f"Object {label} is said to be absent, but it {problem}.")
        if not (masked or len(absent)):
            return None
        if (count := len({*self.ids, *masked})) > MAX_OBJECTS:
            raise UsageError(f"This mask makes {count} objects; the limit is {MAX_OBJECTS}.")
        self.ids += [label for label in masked if label not in self.ids]
        number_of = {label: number for number, label in enumerate(self.ids, 1)}
        numbers = np.zeros(frame.shape[:2], np.uint8)
        for label in masked:
            numbers[mask == label] = number_of[label]
        return FramePrompts(len(self.ids), numbers, [number_of[x] for x in masked], [number_of[x] for x in absent])

    def _ids_in(self, mask: np.ndarray, size: tuple[int, ...]) -> list[int]:
        if mask.shape != size or mask.dtype.kind not in "biu" or mask.min() < 0:
            raise UsageError(f"The mask must be {size} ids from 0 up, not {mask.dtype} {mask.shape}.")
        ids = [int(label) for label in np.unique(mask) if label]
        # As in mask files, 255 is an object only where it is the first and stands alone.
        void_is_object = VOID in self.ids or (ids == [VOID] and not self.ids)
        return [label for label in ids if label != VOID or void_is_object]
