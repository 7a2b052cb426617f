"""The training step's two inputs besides the batch: the static `Plan`, and the `TrainState` on the devices."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.optim.ema import EmaSettings, make_ema
from jaxtrain.engine.step.precision import LossScale, LossScaler, matmul_precision
from jaxtrain.engine.step.weighting import Weighting, make_weightings
from jaxtrain.engine.step.weighting_rules import Balance
from jaxtrain.engine.task import Objective, Task
from jaxtrain.errors import UsageError
from jaxtrain.trees import Variables, named_leaves


class ObjectiveState(NamedTuple):
    """One objective's part of the `TrainState`. Checkpoints store these field names."""

    optimizer: optax.OptState
    loss_scale: LossScale
    updates: Array  # The number of applied updates, which drives the learning rate. Skipped ones do not count.
    skipped_in_a_row: Array
    balance: Balance | None = None  # The state of adaptive loss weighting, if the objective has any.


class TrainState(NamedTuple):
    """Everything on the devices that the next step depends on. It is a pytree, and replicated on all devices.

    Attributes:
      step: the number of finished steps, including skipped ones. It drives the data order, the PRNG keys and the phase.
      variables: the model's Flax collections.
      objectives: by objective, its `optimizer` state, its `loss_scale` and its number of applied `updates`.
      ema: the EMA's state, with the averaged variables as `ema.average`, or None if the run keeps none.
      carry: the `Loss.carry` of the whole global batch, so that the state is the same on any number of devices.
    """

    step: Array
    variables: Variables
    objectives: dict[str, ObjectiveState]
    ema: Any
    carry: Any = None

    @property
    def final_variables(self) -> Variables:
        """The variables to evaluate and deploy: the EMA if there is one, and otherwise `variables`."""
        return self.variables if self.ema is None else self.ema.average


@dataclass(frozen=True)
class Plan:
    """Everything about a training step that is fixed at compile time.

    `Plan.from_config` builds the one that `train` uses. Bind it to `train_step` with `functools.partial` before `jit`.

    Attributes:
      objectives: the objectives by name, in the order in which they run.
      seed: the seed of the PRNG keys in each step's `Context`.
      accumulate: the number of micro-batches for gradient accumulation.
      scaler: the rule for dynamic loss scaling. By default the scale stays 1.
      ema: the transformation that updates the EMA of the variables, or None.
      weightings: the adaptive loss weighting of each objective that has one.
      carry: the `jax.ShapeDtypeStruct`s of `TrainState.carry`, including the axis of the global batch.
      matmul_precision: how products of float32 arrays are computed, as in `jax.default_matmul_precision`.

    Example:
      >>> import jaxtrain
      >>> config = jaxtrain.load_config("examples/new_task.py", {"steps": 100, "accumulate": 2})
      >>> plan = jaxtrain.Plan.from_config(jaxtrain.make_task(config), config)
      >>> list(plan.objectives), plan.accumulate
      (['fit'], 2)
    """

    objectives: dict[str, Objective]
    _: KW_ONLY
    seed: int = 0
    accumulate: int = 1
    scaler: LossScaler = field(default_factory=LossScaler)
    ema: optax.GradientTransformation | None = None
    weightings: dict[str, Weighting] = field(default_factory=dict)
    carry: Any = None
    matmul_precision: str = "highest"

    @classmethod
    def from_config(cls, task: Task, config: ConfigDict) -> Self:
        """Returns the plan for training `task`. A config with durations in epochs must come from `resolve_config`."""
        scaler = LossScaler.from_config(config)
        weightings = make_weightings(config, task.objectives)
        objectives = dict(task.objectives)
        for name, weighting in weightings.items():
            objectives[name] = replace(weighting.objective, loss=weighting.loss)
        return cls(
            objectives,
            seed=config.seed,
            accumulate=config.accumulate,
            scaler=scaler,
            ema=make_ema(settings_from(EmaSettings, config.ema), config.steps),
            weightings=weightings,
            carry=jax.tree.map(lambda row: row.update(shape=(config.batch_size, *row.shape)), task.carry),
            matmul_precision=matmul_precision(config.precision),
        )


def trained_parameters(objective: Objective, variables: Variables) -> dict[str, Array]:
    """Returns the parameters that the objective trains, by dotted name."""
    return {name: leaf for name, leaf in named_leaves(variables["params"]).items() if objective.trains(name)}


def init_state(plan: Plan, variables: Variables) -> TrainState:
    """Creates the state at step 0, with new optimiser states and loss scales, and an EMA equal to the variables.

    Args:
      plan: the plan that `train_step` will be called with.
      variables: the model's initial Flax collections, which must include `params`.

    Returns:
      The state to pass to the first `train_step`.

    Raises:
      UsageError: an objective has no parameters to train.

    Example:
      >>> import jax.numpy as jnp, optax, jaxtrain
      >>> def loss(variables, batch, context):
      ...     return jaxtrain.Loss(((variables["params"]["bias"] - batch["target"]) ** 2).mean())
      >>> plan = jaxtrain.Plan({"fit": jaxtrain.Objective(loss, optax.adam(0.1))})
      >>> state = jaxtrain.init_state(plan, {"params": {"bias": jnp.zeros(3)}})
      >>> int(state.step), list(state.objectives)
      (0, ['fit'])
    """
    trained = {name: trained_parameters(objective, variables) for name, objective in plan.objectives.items()}
    frozen = set(named_leaves(variables["params"])).difference(*trained.values())
    objectives = {}
    for name, params in trained.items():
        if frozen and not params:  # Without frozen parameters, the network has none at all, which is allowed.
            raise UsageError(f"The {name!r} objective has nothing to train. Check optimizer.frozen.")
        objectives[name] = ObjectiveState(
            optimizer=plan.objectives[name].optimizer.init(params),
            loss_scale=plan.scaler.init(),
            updates=jnp.int32(0),
            skipped_in_a_row=jnp.int32(0),
            balance=plan.weightings[name].init() if name in plan.weightings else None,
        )
    ema = plan.ema.init(variables) if plan.ema else None
    return TrainState(jnp.int32(0), variables, objectives, ema, optax.tree.zeros_like(plan.carry))


def random_keys(seed: int) -> dict[str, Array]:
    """Returns the root keys of a run's independent PRNG streams: for initialisation, per example, and per step."""
    return dict(zip(("init", "examples", "steps"), jax.random.split(jax.random.key(seed), 3), strict=True))
