"""What a model family gives to video object segmentation. Data, scoring and prediction know no network."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxtrain.data.loader import Source
from jaxtrain.engine.task import Objective, Program
from jaxtrain.recipes.vos.data.videos import DataSet
from jaxtrain.recipes.vos.sizes import Size
from jaxtrain.trees import Tensors, Variables

MAX_OBJECTS = 100


class VideoSetup(NamedTuple):
    """What a `VideoTracker` is told about its video. Sizes are a height and a width."""

    frame_size: Size
    output_size: Size  # Of the labels.
    benchmark: bool  # Whether to follow the published protocol where that differs from what serves a user best.
    frame_count: int = 0  # 0 for a stream, whose length is unknown.


class FramePrompts(NamedTuple):
    """What the user says about one frame. Objects are numbered from 1, in their order of appearance."""

    object_count: int  # Including the objects that first appear here.
    mask: np.ndarray  # uint8 (H, W) at the frame's size, with the numbers of the `masked` objects.
    masked: Sequence[int]
    absent: Sequence[int]
    # By object, rows (P, 3) of x, y and a label from `points.py`. Only a family that `takes_points` gets any.
    points: Mapping[int, np.ndarray] = {}


class Proposal(NamedTuple):
    """A region of a frame that may be an object."""

    logits: np.ndarray  # Float32 (h, w) over the whole frame, at any size. They are above 0 on the region.
    quality: float  # The IoU that the mask is expected to have with its object.

    @property
    def stability(self) -> float:
        """The area above a logit of 1, as a share of that above -1."""
        return (self.logits > 1).sum() / max(1, (self.logits > -1).sum())


class VideoTracker(Protocol):
    """Follows the objects of one video. Its first frame has prompts."""

    def track(self, frame: np.ndarray, prompts: FramePrompts | None) -> np.ndarray | Array:
        """Returns the objects' numbers (H, W) at the output size, for the next RGB uint8 frame."""

    def probabilities(self) -> Array | None:
        """Returns the latest prediction (C, H, W): background, the objects, and maybe further channels of zeros."""


@dataclass(frozen=True)
class Family:
    """`model.family` names a function from the config to this. The fields without a comment are those of `Task`."""

    init: Callable[[Array], Variables]
    objectives: Mapping[str, Objective]
    start_video: Callable[[Variables, VideoSetup], VideoTracker]
    _: KW_ONLY
    # Samples clips of the videos, by default as AOT does. A batch has uint8 `frames` (B, T, H, W, 3), uint8 `labels`
    # (B, T, H, W) and `object_count` (B,).
    clips: Callable[[Sequence[DataSet]], Source] | None = None
    ramps: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # As `Run.ramps`.
    takes_points: bool = False  # Otherwise the config's `prompter` turns boxes and clicks into masks.
    # Returns the regions of an RGB frame, which may overlap. With None, the config's `prompter` finds them.
    propose_objects: Callable[[Variables, np.ndarray], list[Proposal]] | None = None
    phase: Callable[[int], Hashable] = lambda step: None
    pretrained: Callable[[Variables], Variables] = lambda shapes: {}
    programs: Callable[[Variables], Mapping[str, Program]] = lambda variables: {}
    optional_tensors: Mapping[str, Any] = field(default_factory=dict)
    adapt_tensors: Callable[[Tensors], Tensors] = dict
    may_change_on_resume: Collection[str] = ()
    memory_settings: Collection[str] = ()
