"""Adding a term to the loss of an existing task."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxtrain.engine.task import Batch, Context, Loss, Task
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.trees import Variables


class _Outputs(dict):
    def __missing__(self, key: str) -> Any:
        raise UsageError(f"This task's loss has no output {key!r}. It has: {', '.join(self) or 'none'}.")


def add_loss_term(
    task: Task, name: str, term: Callable[[Mapping[str, Any], Batch], Array], weight: float = 1.0, objective: str = ""
) -> Task:
    """Adds `weight * term(outputs, batch)` to a task's loss, where `outputs` are its `Loss.outputs`.

    The term is logged unweighted as `train/loss_NAME`, and the task's own loss as `train/loss_main`. If the task
    declares terms for adaptive weighting, this becomes one of them.

    Args:
      task: the task to extend.
      name: the term's name.
      term: a pure function that returns a scalar, the mean over the examples.
      weight: the term's factor.
      objective: the name of the objective to extend. By default it is the last.

    Returns:
      The extended task.

    Example:
      >>> import jaxtrain
      >>> def small_logits(outputs, batch):
      ...     return (outputs["logits"] ** 2).mean()
      >>> def extend(task, config):
      ...     return jaxtrain.add_loss_term(task, "small_logits", small_logits, weight=0.01)
    """
    objective = objective or list(task.objectives)[-1]
    require_choice("objective", objective, task.objectives)
    original, key = task.objectives[objective], f"loss_{name}"

    def extended(variables: Variables, batch: Batch, context: Context) -> Loss:
        loss = original.loss(variables, batch, context)
        value = jnp.asarray(term(_Outputs(loss.outputs), batch), jnp.float32)
        if key in loss.metrics or name == "main":
            raise UsageError(f"The loss has a term {name!r} already. Choose another name.")
        if value.ndim:
            raise UsageError(f"The loss term {name!r} must be a scalar, not of shape {value.shape}. Take its mean.")
        # Under deep supervision, adaptive weighting reads every term in every stage.
        first_stage, *other_stages = original.terms.stages
        in_stages = {key + first_stage: value} | {key + stage: jnp.float32(0) for stage in other_stages}
        metrics = {"loss_main": loss.value, **loss.metrics, key: value, **in_stages}
        return loss._replace(value=loss.value + weight * value, metrics=metrics)

    terms = original.terms._replace(names=[*original.terms.names, key]) if original.terms.names else original.terms
    return replace(task, objectives={**task.objectives, objective: replace(original, loss=extended, terms=terms)})
