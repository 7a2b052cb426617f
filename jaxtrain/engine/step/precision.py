"""The dtype that networks compute in, and fp16's dynamic loss scale."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.errors import require_choice

_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}


def nvidia_generation() -> float:
    """The GPU's compute capability: 7 is Volta and 8 Ampere. Any other device has 0."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return float(capability) if "." in capability else 0


def resolve_precision(precision: str) -> str:
    """`auto` becomes bf16 on TPUs and on GPUs since Ampere, fp16 on Volta and Turing, and otherwise fp32."""
    require_choice("precision", precision, ["auto", *_DTYPES])
    if precision != "auto":
        return precision
    if jax.default_backend() == "tpu" or nvidia_generation() >= 8:
        return "bf16"
    return "fp16" if nvidia_generation() >= 7 else "fp32"


def compute_dtype(precision: str) -> DTypeLike:
    """What a recipe casts its network's input to. Weights, optimiser state and losses stay float32."""
    return _DTYPES[resolve_precision(precision)]


class LossScale(NamedTuple):
    value: Array
    good_steps: Array
    replays: Array | None = None  # Used so far, where any are allowed.


@dataclass(frozen=True)
class LossScaler:
    """The rule of PyTorch's GradScaler, with an optional ceiling. The defaults hold the scale at 1."""

    initial: float = 1.0
    growth: float = 1.0
    backoff: float = 1.0
    interval: int = 2000
    ceiling: float = 0.0
    replays: int = 0
    replays_per_step: int = 8

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        if resolve_precision(config.precision) != "fp16":
            return cls(replays=config.loss_scale.replays)  # The state is the same wherever `auto` runs.
        return cls(**{key: value for key, value in config.loss_scale.items() if key != "floor"})

    def init(self) -> LossScale:
        return LossScale(jnp.float32(self.initial), jnp.int32(0), jnp.int32(0) if self.replays else None)

    def adjust(self, scale: LossScale, finite: Array) -> LossScale:
        good_steps = jnp.where(finite, scale.good_steps + 1, 0)
        grown = scale.value * self.growth
        value = jnp.where((good_steps >= self.interval) & jnp.isfinite(grown), grown, scale.value)
        value = jnp.where(finite, value, scale.value * self.backoff)
        return LossScale(jnp.minimum(value, self.ceiling or jnp.inf), good_steps % self.interval, scale.replays)
