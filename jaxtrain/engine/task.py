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

from jaxtrain.errors import UsageError
from jaxtrain.storage.outputs import Output
from jaxtrain.trees import Variables

Params = dict[str, Array]
"""Parameters, or their gradients, by their dotted names inside the `params` collection."""

Batch = dict[str, Any]
"""The arrays (B, ...) of B examples, under the keys that `Source.example` gave them."""

Pictures = dict[str, np.ndarray]
"""Images by name: uint8 (H, W, 3), or (H, W, 4) with alpha."""

Case = dict[str, Any]
"""The result for one video, class or question of an evaluation, as text and numbers by column name."""


@struct.dataclass
class Context:
    """What a loss function receives besides the variables and the batch. B is the size of its micro-batch.

    Attributes:
      step: the number of finished steps. It is traced, so a ramp that depends on it causes no recompilation.
      keys: (B,) one PRNG key per example. An example gets the same key however the batch is split.
      shared_key: one PRNG key per step, the same on all devices.
      ema: the EMA of the variables, or None if the run keeps none.
      phase: the static value that `Task.phase` returned for this step.
      axis: the name of the device axis, for `lax.psum` and other collectives, or None on a single unmapped device.
      loss_scale: the objective's current loss scale, for a loss that takes a gradient itself in fp16.
      loss_weights: the state of adaptive loss weighting, by objective. The engine applies it, not the loss.
      carry: (B, ...) the `Loss.carry` of these rows in the previous step. It is zero at first and after a skipped step.
      repeat: the index of this update among the objective's `repeats` in this step.
    """

    step: Array
    keys: Array
    shared_key: Array
    ema: Variables | None = None
    phase: Hashable = struct.field(pytree_node=False, default=None)
    axis: str | None = struct.field(pytree_node=False, default=None)
    loss_scale: Array | float = 1.0
    loss_weights: Mapping[str, Array] = struct.field(default_factory=dict)
    carry: Any = None
    repeat: int = struct.field(pytree_node=False, default=0)

    def drawing_for(self, purpose: str) -> Self:
        """Returns a copy whose PRNG keys are specific to `purpose` and to this repeat.

        Without this, all objectives and repeats of a step draw the same random numbers.
        """
        stream = np.uint32(zlib.crc32(f"{purpose} {self.repeat}".encode()))
        keys = jax.vmap(jax.random.fold_in, (0, None))(self.keys, stream)
        return replace(self, keys=keys, shared_key=jax.random.fold_in(self.shared_key, stream))


class PerExample(NamedTuple):
    """A metric that is kept for every example instead of being averaged, as an AUC needs.

    The values are gathered from all devices and micro-batches, and `Task.summarise_epoch` receives a whole epoch's.

    Attributes:
      values: (B, ...) one row per example.
    """

    values: Array


class Loss(NamedTuple):
    """What a loss function returns.

    Attributes:
      value: the scalar to minimise: the mean over the examples, in float32.
      metrics: values to log as `train/NAME`. Each is a scalar, a `clu.metrics.Average` if examples count unequally, or
        a `PerExample`.
      mutable: new values of collections other than `params`, such as `batch_stats`. They are averaged over devices.
      carry: (B, ...) arrays shaped like `Task.carry`, which the next step receives as `Context.carry`.
      outputs: what the network computed, by name, for `add_loss_term` and other wrappers. Unused ones cost nothing.
    """

    value: Array
    metrics: Mapping[str, Any] = {}
    mutable: Mapping[str, Any] = {}
    carry: Any = None
    outputs: Mapping[str, Any] = {}


LossFunction = Callable[[Variables, Batch, Context], Loss]
"""A pure function `loss(variables, batch, context)`. It is traced, and sees one micro-batch on one device."""


class Sam(NamedTuple):
    """Sharpness-aware minimisation (Foret et al., 2021): the update uses the gradient at `params + radius * g / |g|`.

    `make_objective` builds this from `optimizer.sam`.

    Attributes:
      radius: the length of the ascent step.
      clip: a function applied to the first pass's gradient g before its direction is taken.
      running_statistics: whether BatchNorm uses its running statistics in the second pass.
    """

    radius: float
    clip: Callable[[Params], Params] = dict
    running_statistics: bool = False


class Terms(NamedTuple):
    """The terms of a loss, declared so that the `weighting` settings can weight them adaptively.

    Attributes:
      names: the entries of `Loss.metrics` that hold the terms, unweighted.
      shared: the name of a parameter that all terms depend on, at which GradNorm compares their gradients.
      stages: for deep supervision, each stage's suffix to the names of the terms, and its factor in the total loss. The
        weights adapt to the first stage.
    """

    names: Sequence[str] = ()
    shared: str = ""
    stages: Mapping[str, float] = {"": 1.0}


@dataclass(frozen=True)
class ScheduleOf:
    """A value for `Objective.learning_rate` that is dropped when the objective gets another optimiser."""

    optimizer: optax.GradientTransformation
    schedule: optax.Schedule

    def __call__(self, updates: Any) -> Any:
        return self.schedule(updates)


@dataclass(frozen=True)
class Objective:
    """A loss, the parameters that it trains, and their optimiser.

    `make_objective` builds one from a config. Construct it yourself to control the whole optax chain. Parameters are
    named by their dotted path inside `params`, such as `encoder.conv1.kernel`.

    Attributes:
      loss: the function to minimise.
      optimizer: an optax transformation. It sees a flat dict of the trained parameters by name.
      trains: returns whether this objective trains the parameter with a given name.
      paused: for each phase, the parameters (globs) that are frozen during it, together with their optimiser state.
      learning_rate: the optimiser's schedule. It is only used to log `train/lr`.
      multiplier: a factor applied to the gradient.
      penalty: the weight of a gradient-norm penalty in the loss.
      sam: the settings of sharpness-aware minimisation, or None.
      repeats: the number of consecutive updates on the same batch.
      every: the objective runs in the first step, and then once in this many steps.
      terms: the terms of the loss, for adaptive weighting.
    """

    loss: LossFunction
    optimizer: optax.GradientTransformation
    _: KW_ONLY
    trains: Callable[[str], bool] = lambda name: True
    paused: Mapping[Hashable, Collection[str]] = field(default_factory=dict)
    learning_rate: optax.Schedule | None = None
    multiplier: float = 1.0
    penalty: float = 0.0
    sam: Sam | None = None
    repeats: int = 1
    every: int = 1
    terms: Terms = field(default_factory=Terms)

    def __post_init__(self) -> None:
        if isinstance(self.learning_rate, ScheduleOf) and self.learning_rate.optimizer is not self.optimizer:
            object.__setattr__(self, "learning_rate", None)

    def attempts(self, steps: Any) -> Any:
        """Returns how many updates this objective attempts in the first `steps` steps, which may be traced."""
        active_steps = -(-steps // self.every)  # This rounds up.
        return self.repeats * active_steps


@dataclass(frozen=True)
class Evaluation:
    """What an evaluator returns.

    Attributes:
      scores: the metrics by name, which are logged as `eval/NAME`. They must include `Task.metric`.
      baseline: what a trivial method scores on `Task.metric`. It is shown beside the score.
      baseline_method: what that method does, such as "copying the first mask".
      on_training_data: whether any of the scored data is also trained on. With None, the name of `data.split` decides.
      details: further JSON values for the `--output` file of `--mode=eval` and `--mode=score`.
      pictures: images of the results.
      cases: one row for each video, class or question. They are written as a CSV file, and the report lists the worst.
      badness: returns how bad a case is, with higher being worse. By default its `Task.metric` column decides.
      timelines: for each video, worst first, its objects' frame numbers and scores. The report plots the first few.
    """

    scores: dict[str, float]
    baseline: float | None = None
    _: KW_ONLY
    baseline_method: str = ""
    on_training_data: bool | None = None
    details: dict[str, Any] = field(default_factory=dict)
    pictures: Pictures = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    badness: Callable[[Case], float] | None = None
    timelines: Mapping[str, Mapping[str, tuple[Sequence[float], Sequence[float]]]] = field(default_factory=dict)


class PromptFlags(NamedTuple):
    """The flags that say which objects to segment, as they were typed.

    Attributes:
      boxes: the text of each `--box`.
      points: the text of each `--point`.
      absent: the text of `--absent`.
      file: the path in `--prompts`.
    """

    boxes: Sequence[str] = ()
    points: Sequence[str] = ()
    absent: str = ""
    file: Path | None = None


class Request(NamedTuple):
    """The arguments of `--mode=predict`, as `Task.predict` receives them.

    `input` and `mask` are the paths in `--input` and `--mask`, or None. Without `input`, predict on `data.split`.
    `destination` is the real `--output`, with which a task can check early that its files may be placed there.
    """

    input: Path | None
    mask: Path | None
    output: Path  # An empty folder to write into. Its files go to the destination once `predict` has succeeded.
    destination: Output
    prompts: PromptFlags = PromptFlags()

    def refuse_mask(self) -> None:
        """Refuses `--mask` and the other prompts, for a recipe that takes none."""
        for flag, value in zip(("mask", "box", "point", "absent", "prompts"), (self.mask, *self.prompts), strict=True):
            if value:
                raise UsageError(f"--{flag} has no use in this recipe.")


class Program(NamedTuple):
    """An inference function that `--mode=export` writes as StableHLO.

    Attributes:
      function: a pure function that closes over its weights. It takes and returns arrays in plain dicts, lists and
        tuples.
      arguments: the shapes and dtypes of its arguments, as `jax.ShapeDtypeStruct`s.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def uint8_spec(*shape: int) -> jax.ShapeDtypeStruct:
    """Describes a uint8 argument of a `Program`."""
    return jax.ShapeDtypeStruct(shape, np.uint8)


def float32_spec(*shape: int) -> jax.ShapeDtypeStruct:
    """Describes a float32 argument of a `Program`."""
    return jax.ShapeDtypeStruct(shape, np.float32)


class Frozen(NamedTuple):
    """Another recipe's network that a task uses without training it, such as a teacher for distillation.

    Attributes:
      config: the config that builds the network.
      weights: a run folder, a checkpoint folder or a weights file. If it is empty, the network is trained first, in a
        subfolder of the run.
      command: the command that trains the network. If it is set, empty `weights` are an error that shows this command.
    """

    config: ConfigDict
    weights: str = ""
    command: str = ""


@dataclass(frozen=True)
class PublishedWeights:
    """A value for `Task.pretrained` that gives all variables, so that eval, predict and export need no trained run.

    Attributes:
      name: where the weights come from, for the log and for score files.
      load: takes the shapes of all variables, and returns the variables.
    """

    name: str
    load: Callable[[Variables], Variables]

    def __call__(self, shapes: Variables) -> Variables:
        return self.load(shapes)


@dataclass(frozen=True)
class Teacher:
    """A value for `Task.predict` that also offers `--mode=label`, which turns raw input into training data.

    Attributes:
      predict: runs inference, as any `Task.predict` does.
      label: takes the variables, a `Request` and the origin of the weights. It runs in every process and writes
        straight into `Request.output`, so it must itself resume, share out its work and spare existing files.
    """

    predict: Callable[[Variables, Request], None]
    label: Callable[[Variables, Request, str], None]

    def __call__(self, variables: Variables, request: Request) -> None:
        self.predict(variables, request)


class ScoringKey(str):
    """An entry of `Task.may_change_on_resume` for config keys that affect the scores, such as an IoU threshold.

    When such a key changes, the best checkpoints so far are kept and the ranking starts anew.
    """


class FirstWeightsKey(str):
    """An entry of `Task.may_change_on_resume` for config keys that choose initial weights, such as a backbone's.

    A resumed run may leave such a key empty. Another value is refused, since it could not take effect.
    """


@dataclass(frozen=True)
class Task:
    """A recipe as a bundle of plain functions: its model, losses, data and evaluation.

    The function that a config's `task` names builds one. That happens several times in a command, so it must be cheap
    and read no data. Only `init`, `objectives` and `source` are required.

    Attributes:
      init: returns new variables from a PRNG key. It must be pure, because it is jitted or only traced.
      objectives: the losses and their optimisers by name, which run in order within each step. The last one logs
        `train/loss` and so on, and the others `train/NAME/loss`.
      source: opens the training data: a `Source`, or any sequence of examples.
      evaluator: opens the held-out data and returns a function that scores variables on it. It is opened before
        training, so that a mistake shows early. The function runs in every process of a distributed job.
      final_test: the same as `evaluator`, for a test set that is scored once, when training is over.
      metric: the name of the score that decides which checkpoint is best.
      higher_is_better: whether `metric` should rise.
      phase: returns a static value for a step, which the loss gets as `Context.phase`. Each value compiles once.
      carry: the `jax.ShapeDtypeStruct`s, without the batch axis, of what each row of a batch passes to the next step.
      pretrained: given the shapes of all variables, returns those that come from pretrained weights, such as a
        backbone's, or is a `PublishedWeights`. It is not called if `--weights` are given.
      frozen: other recipes' networks by name. The engine adds their variables as `variables["frozen"][name]`.
      prepare: completes a new run's variables on the host, and may read data.
      prepare_given_weights: whether `prepare` is also called when the run starts from `--weights`.
      from_data: for config keys that the data decides, such as the class names, the functions that compute them. They
        are called if the key is empty. Runs and exports store the values.
      weights_depend_on: config keys (globs) that must match those the weights were trained with, and whose change no
        tensor's shape need reveal, such as `model.activation`.
      may_change_on_resume: the task's config keys (globs) that do not affect what is learned, so that a resumed run
        may change them. Each is a plain string, a `ScoringKey` or a `FirstWeightsKey`.
      hooks: returns the task's own `Hook`s.
      summarise_epoch: computes scores, logged as `epoch/NAME`, from a whole epoch's `PerExample` metrics.
      optional_tensors: tensors (globs) that a weights file may lack, with the value that each is then filled with.
      replaceable_tensors: tensors (globs) that may be missing, surplus or of another size in the weights that a run
        fine-tunes, such as a classifier's head.
      adapt_tensors: renames, drops or reshapes the tensors of a weights file, so that other programs' files load.
      pictures: draws the model's output on a training batch.
      preview: draws a training batch without a model, for `--mode=preview`.
      predict: runs inference and writes its files, for `--mode=predict`. It may be a `Teacher`.
      programs: returns the functions that `--mode=export` writes as StableHLO, by name.
      score: scores the predictions saved at a path, for `--mode=score`.
      score_needs_from_data: whether the keys of `from_data` must be filled in before `score` is called.
      pack: writes the data into a folder as a few large files, for `--mode=pack`.
      memory_settings: the task's config keys that an out-of-memory error advises to lower or to switch on.

    Example:
      >>> import jax, numpy as np, jaxtrain
      >>> class Ones:
      ...     def __len__(self):
      ...         return 100
      ...     def example(self, entry, rng):
      ...         return {"target": np.float32(1)}
      >>> def loss(variables, batch, context):
      ...     return jaxtrain.Loss(((variables["params"]["bias"] - batch["target"]) ** 2).mean())
      >>> task = jaxtrain.Task(
      ...     init=lambda key: {"params": {"bias": jax.random.normal(key)}},
      ...     objectives={"fit": jaxtrain.make_objective(jaxtrain.base_config(), loss)},
      ...     source=Ones,
      ... )
      >>> len(task.source())
      100
    """

    init: Callable[[Array], Variables]
    objectives: Mapping[str, Objective]
    source: Callable[[], Any]
    _: KW_ONLY
    evaluator: Callable[[], Callable[[Variables], Evaluation]] | None = None
    final_test: Callable[[], Callable[[Variables], Evaluation]] | None = None
    metric: str = ""
    higher_is_better: bool = True
    phase: Callable[[int], Hashable] = lambda step: None
    carry: Any = None
    pretrained: Callable[[Variables], Variables] = lambda shapes: {}
    frozen: Mapping[str, Frozen] = field(default_factory=dict)
    prepare: Callable[[Variables], Variables] = dict
    prepare_given_weights: bool = False
    from_data: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    weights_depend_on: Collection[str] = ()
    may_change_on_resume: Collection[str] = ()
    hooks: Callable[[], Sequence[Any]] = tuple
    summarise_epoch: Callable[[Batch], dict[str, float]] | None = None
    optional_tensors: Mapping[str, Any] = field(default_factory=dict)
    replaceable_tensors: Collection[str] = ()
    adapt_tensors: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]] = dict
    pictures: Callable[[Variables, Batch], Pictures] | None = None
    preview: Callable[[Batch], Pictures] | None = None
    predict: Callable[[Variables, Request], None] | None = None
    programs: Callable[[Variables], Mapping[str, Program]] = lambda variables: {}
    score: Callable[[Path], Evaluation] | None = None
    score_needs_from_data: bool = True
    pack: Callable[[Path], None] | None = None
    memory_settings: Collection[str] = ()
