"""Update rules from outside jaxtrain: any of optax's by its name, or a user's function."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain.config.code import load_function
from jaxtrain.engine.optim.algorithms import ALGORITHMS, Hyperparameters
from jaxtrain.errors import UsageError, require_choice

MakeRule = Callable[[Hyperparameters], optax.GradientTransformation]
# Muon has the second for the parameters that it leaves to Adam.
_DECAY_ARGUMENTS = ("weight_decay", "adam_weight_decay")


def _optax_algorithms() -> dict[str, Callable]:
    functions = {name: getattr(optax, name) for name in dir(optax)}
    functions |= {f"contrib.{name}": getattr(optax.contrib, name) for name in dir(optax.contrib)}
    return {
        name: function
        for name, function in functions.items()
        if inspect.isfunction(function) and "scale_by" not in name
        if "learning_rate" in inspect.signature(function).parameters
    }


def _load_algorithm(name: str) -> Callable:
    if ":" in name:
        return load_function("optimizer.name", name)
    from_optax = _optax_algorithms()
    require_choice("optimizer.name", name, [*ALGORITHMS, *sorted(from_optax.keys() - ALGORITHMS.keys())])
    return from_optax[name]


def find_algorithm(name: str, arguments: dict[str, Any]) -> MakeRule:
    """Returns what `optimizer.name` names. A function from outside gets those `arguments` that it takes."""
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    function = _load_algorithm(name)
    parameters = inspect.signature(function).parameters

    def make_rule(hyper: Hyperparameters) -> optax.GradientTransformation:
        offered = arguments | dict.fromkeys(_DECAY_ARGUMENTS, hyper.weight_decay)
        offered |= {key: hyper.momentum for key in ("b1", "momentum") if isinstance(hyper.momentum, jax.Array)}
        taken = {key: value for key, value in offered.items() if key in parameters}
        rule = function(learning_rate=hyper.learning_rate, **taken)
        if "weight_decay" in parameters or not hyper.weight_decay:
            return rule
        decay = optax.add_decayed_weights(lambda updates: -hyper.weight_decay * hyper.learning_rate(updates))
        return optax.chain(rule, decay)

    _try_one_update(name, make_rule)
    return make_rule


def _try_one_update(name: str, make_rule: MakeRule) -> None:
    """Refuses a rule that takes no schedule, needs more than the gradient, or has a state that cannot be saved."""

    def update(params: Any) -> optax.OptState:
        rule = make_rule(Hyperparameters(optax.constant_schedule(1e-3), 0.0, 0.9, 0.999, 1e-8, False, 0.0))
        return rule.update(params, rule.init(params), params)[1]

    try:
        state = jax.eval_shape(update, {"kernel": jax.ShapeDtypeStruct((2, 2), jnp.float32)})
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"optimizer.name={name} must take a schedule as `learning_rate`, and return an optax transformation that "
            f"needs only gradients and parameters: {error}"
        ) from error
    if any(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(state)):
        raise UsageError(f"optimizer.name={name} keeps a typed random key, which checkpoints cannot hold.")
