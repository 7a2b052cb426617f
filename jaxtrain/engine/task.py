"""The contract between a recipe and the engine."""

import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax
from flax import struct
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.loader import Source
from jaxtrain.errors import UsageError
from jaxtrain.storage.outputs import Output
from jaxtrain.trees import Variables

Params = dict[str, Array]  # By their dotted names.
Batch = dict[str, Any]  # Arrays whose first axis is the example.
Pictures = dict[str, np.ndarray]  # Name -> uint8 (H, W, 3), or (H, W, 4) with alpha.
Case = dict[str, Any]  # One video, class or question of an evaluation: text and numbers.


@struct.dataclass
class Context:
    """What a loss knows besides its variables and its batch."""

    step: Array  # Steps finished so far. Traced, so a ramp on it compiles nothing anew.
    keys: Array  # (B,): one key per example, the same however the batch is split.
    shared_key: Array  # One key per step, the same on all devices.
    ema: Variables | None = None
    phase: Hashable = struct.field(pytree_node=False, default=None)
    axis: str | None = struct.field(pytree_node=False, default=None)  # Names the devices, for `lax.psum` and the like.
    loss_scale: Array | float = 1.0  # The objective's, for a loss that takes a gradient of its own in fp16.
    loss_weights: Mapping[str, Array] = struct.field(default_factory=dict)  # By objective; `weighting` applies them.
    carry: Any = None  # (B, ...): what the last step's loss left for these rows. Zeros at first and after a skip.
    repeat: int = struct.field(pytree_node=False, default=0)  # Which of the objective's updates in this step, from 0.

    def drawing_for(self, purpose: str) -> Self:
        """With keys of their own for that purpose and this repeat. Otherwise all of a step's updates share theirs."""
        stream = np.uint32(zlib.crc32(f"{purpose} {self.repeat}".encode()))
        keys = jax.vmap(jax.random.fold_in, (0, None))(self.keys, stream)
        return replace(self, keys=keys, shared_key=jax.random.fold_in(self.shared_key, stream))


class PerExample(NamedTuple):
    """A metric (B, ...) that is gathered from all devices, not averaged, and kept for `Task.summarise_epoch`."""

    values: Array


class Loss(NamedTuple):
    """What a loss function returns."""

    value: Array  # The mean over the examples, in float32.
    metrics: Mapping[str, Any] = {}  # Scalars, `PerExample`s, or `clu.metrics.Average`s if examples count unequally.
    mutable: Mapping[str, Any] = {}  # New values of collections other than `params`; averaged over devices.
    carry: Any = None  # (B, ...), shaped like `Task.carry`: for the next step's `Context.carry`.


LossFunction = Callable[[Variables, Batch, Context], Loss]


class Sam(NamedTuple):
    """Sharpness-aware minimisation (Foret et al., 2021)."""

    radius: float
    clip: Callable[[Params], Params] = dict  # What the first pass's gradient goes through.
    running_statistics: bool = False  # Whether BatchNorm uses them in the second pass.


class Terms(NamedTuple):
    """The parts of a loss that the `weighting` settings may weigh anew."""

    names: Sequence[str] = ()  # The metrics that report them, unweighted.
    shared: str = ""  # A parameter that all of them depend on, for GradNorm.
    # For a network with several stages: what follows the names of each one's terms, and its factor. The first leads.
    stages: Mapping[str, float] = {"": 1.0}


@dataclass(frozen=True)
class Objective:
    """A loss, the parameters it trains and how. Parameters are named by their dotted path inside `params`."""

    loss: LossFunction
    optimizer: optax.GradientTransformation  # Sees a flat dict of the trained parameters.
    _: KW_ONLY
    trains: Callable[[str], bool] = lambda name: True
    # Phase -> patterns of trained parameters that it leaves untouched, with their optimiser state.
    paused: Mapping[Hashable, Collection[str]] = field(default_factory=dict)
    learning_rate: optax.Schedule | None = None  # For the reports only.
    multiplier: float = 1.0  # Of the gradient.
    penalty: float = 0.0  # The weight of the gradient's norm in the loss.
    sam: Sam | None = None
    repeats: int = 1  # Updates in a row, on the same batch.
    every: int = 1  # It takes part in the first step, and then in one of so many.
    terms: Terms = field(default_factory=Terms)

    def attempts(self, steps: Any) -> Any:
        """At an update, within the first so many steps."""
        return self.repeats * -(-steps // self.every)


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    baseline: float | None = None  # What a trivial method scores on the task's metric.
    _: KW_ONLY
    # Whether any of the scored data is trained on. None leaves it to the name of `data.split`.
    on_training_data: bool | None = None
    details: dict[str, Any] = field(default_factory=dict)  # JSON values, written with `--output`.
    pictures: Pictures = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)  # One row each, for a CSV file.
    badness: Callable[[Case], float] | None = None  # Finds the worst cases, unless they have the task's metric.


class Request(NamedTuple):
    """The files that `predict` was given."""

    input: Path | None
    mask: Path | None
    output: Path  # An empty folder to write into. Its files go to the destination once `predict` has succeeded.
    destination: Output
    absent: str = ""  # `--absent`: objects that are not in a frame.

    def refuse_mask(self) -> None:
        if self.mask or self.absent:
            raise UsageError(f"{'--mask' if self.mask else '--absent'} has no use in this recipe.")


class Program(NamedTuple):
    """A function to deploy, with its weights inside. It takes and returns arrays in plain dicts, lists and tuples."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # As `jax.ShapeDtypeStruct`s.


def pixels(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.uint8)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


class Frozen(NamedTuple):
    """Another recipe's network, which a task uses and does not train."""

    config: ConfigDict
    weights: str = ""  # If empty, it is trained first, in a folder inside the run's,
    command: str = ""  # unless this says how the user must train it.


class ScoringKey(str):
    """A pattern in `Task.may_change_on_resume` whose change alters the scores, so that the ranking starts anew."""


class FirstWeightsKey(str):
    """A pattern in `Task.may_change_on_resume` for a key that chooses a new run's weights.

    A resumed run may leave such a key empty. Another value is refused, since it could not take effect.
    """


@dataclass(frozen=True)
class Task:
    """A recipe, as plain functions. Building one must be cheap and read no data."""

    init: Callable[[Array], Variables]  # From a key; pure, so that it can be jitted or only traced.
    objectives: Mapping[str, Objective]  # Run in order within a step. All but the last report under their names.
    source: Callable[[], Source]  # Opens the training data.
    _: KW_ONLY
    # Opens the held-out data, so that a mistake there shows before training, and returns what scores weights on it.
    # That runs in every process, and may split its work with `processes.share` and `processes.gather`.
    evaluator: Callable[[], Callable[[Variables], Evaluation]] | None = None
    final_test: Callable[[], Callable[[Variables], Evaluation]] | None = None  # Likewise, but used once, at the end.
    metric: str = ""  # The score that says which checkpoint is best.
    higher_is_better: bool = True
    phase: Callable[[int], Hashable] = lambda step: None  # A static choice from the step; each compiles once.
    carry: Any = None  # The `jax.ShapeDtypeStruct`s of what each row of a batch hands to the next step.
    # From the variables' shapes, the part of them that comes from elsewhere when no `--weights` are given.
    pretrained: Callable[[Variables], Variables] = lambda shapes: {}
    # Their variables are under `variables["frozen"][name]`, which `init` leaves out.
    frozen: Mapping[str, Frozen] = field(default_factory=dict)
    prepare: Callable[[Variables], Variables] = dict  # Completes a new run's variables on the host; may read data.
    # Keys that the data decides if they are empty, such as the names of classes. Runs and exports keep their values.
    from_data: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    # Patterns of the keys that give the weights their meaning, and whose change no tensor's shape need betray.
    weights_depend_on: Collection[str] = ()
    # Patterns of the task's own config keys that do not alter what is learned: plain strings, `ScoringKey`s and
    # `FirstWeightsKey`s.
    may_change_on_resume: Collection[str] = ()
    hooks: Callable[[], Sequence[Any]] = tuple  # Returns the task's own `Hook`s.
    summarise_epoch: Callable[[Batch], dict[str, float]] | None = None  # Scores an epoch's `PerExample` metrics.
    # Patterns of the tensors that a weights file may lack, with the values that they then take.
    optional_tensors: Mapping[str, Any] = field(default_factory=dict)
    # Patterns of the tensors that a run's first weights may lack, have in another shape, or have in excess.
    replaceable_tensors: Collection[str] = ()
    # Renames, drops or reshapes the tensors of other programs' files.
    adapt_tensors: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]] = dict
    pictures: Callable[[Variables, Batch], Pictures] | None = None  # Draws a training batch.
    preview: Callable[[Batch], Pictures] | None = None  # Draws one without weights, as the network will get it.
    predict: Callable[[Variables, Request], None] | None = None
    programs: Callable[[Variables], Mapping[str, Program]] = lambda variables: {}  # What `export` writes as StableHLO.
    score: Callable[[Path], Evaluation] | None = None  # Rates saved predictions.
    score_needs_from_data: bool = True
    pack: Callable[[Path], None] | None = None  # Writes the data as a few large files.
    memory_settings: Collection[str] = ()  # The recipe's own keys to lower, or to switch on, when memory runs out.
