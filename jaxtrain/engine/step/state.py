"""Everything on the devices that the next step depends on."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.optim.ema import make_ema
from jaxtrain.engine.step.precision import LossScale, LossScaler
from jaxtrain.engine.step.weighting import Weighting, make_weightings
from jaxtrain.engine.step.weighting_rules import Balance
from jaxtrain.engine.task import Objective, Task
from jaxtrain.errors import UsageError
from jaxtrain.trees import Variables, named_leaves


class ObjectiveState(NamedTuple):
    optimizer: optax.OptState
    loss_scale: LossScale
    updates: Array  # Applied updates, which drive rates. The other attempts were skipped.
    skipped_in_a_row: Array
    balance: Balance | None = None


class TrainState(NamedTuple):
    step: Array  # Attempts, which drive data, keys and phases.
    variables: Variables
    objectives: dict[str, ObjectiveState]
    ema: Any  # An `Ema`, or None.
    carry: Any = None  # Of the whole batch, so that the state is the same on any number of devices.

    @property
    def final_variables(self) -> Variables:
        """What evaluation uses: the average if there is one."""
        return self.variables if self.ema is None else self.ema.average


@dataclass(frozen=True)
class Plan:
    """Everything static about a step."""

    objectives: dict[str, Objective]
    _: KW_ONLY
    seed: int = 0
    accumulate: int = 1
    scaler: LossScaler = field(default_factory=LossScaler)
    ema: optax.GradientTransformation | None = None
    weightings: dict[str, Weighting] = field(default_factory=dict)  # By objective.
    carry: Any = None  # Shapes, with the batch axis.

    @classmethod
    def from_config(cls, task: Task, config: ConfigDict) -> Self:
        scaler, weightings = LossScaler.from_config(config), make_weightings(config, task.objectives)
        weighted = {name: replace(x.objective, loss=x.loss) for name, x in weightings.items()}
        carry = jax.tree.map(lambda x: x.update(shape=(config.batch_size, *x.shape)), task.carry)
        objectives = {**task.objectives, **weighted}
        return cls(
            objectives,
            seed=config.seed,
            accumulate=config.accumulate,
            scaler=scaler,
            ema=make_ema(config),
            weightings=weightings,
            carry=carry,
        )


def trained_parameters(objective: Objective, variables: Variables) -> dict[str, Array]:
    return {name: leaf for name, leaf in named_leaves(variables["params"]).items() if objective.trains(name)}


def init_state(plan: Plan, variables: Variables) -> TrainState:
    trained = {name: trained_parameters(objective, variables) for name, objective in plan.objectives.items()}
    frozen = set(named_leaves(variables["params"])).difference(*trained.values())
    objectives = {}
    for name, params in trained.items():
        if frozen and not params:  # A network may have no parameters at all.
            raise UsageError(f"The {name!r} objective has nothing to train. Check optimizer.frozen.")
        optimizer = plan.objectives[name].optimizer.init(params)
        balance = plan.weightings[name].init() if name in plan.weightings else None
        objectives[name] = ObjectiveState(optimizer, plan.scaler.init(), jnp.int32(0), jnp.int32(0), balance)
    ema = plan.ema.init(variables) if plan.ema else None
    return TrainState(jnp.int32(0), variables, objectives, ema, optax.tree.zeros_like(plan.carry))


def random_keys(seed: int) -> dict[str, Array]:
    """The independent streams of a run."""
    return dict(zip(("init", "examples", "steps"), jax.random.split(jax.random.key(seed), 3), strict=True))
