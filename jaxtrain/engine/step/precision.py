"""Mixed precision: the dtype that networks compute in, and dynamic loss scaling for fp16."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.fused_attention import cuda_compute_capability

_DTYPES = {"fp32": jnp.float32, "tf32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}


def resolve_precision(precision: str) -> str:
    """Replaces `auto` by bf16 on TPUs and on GPUs since Ampere, by fp16 on Volta and Turing, and otherwise by fp32."""
    require_choice("precision", precision, ["auto", *_DTYPES])
    if precision != "auto":
        return precision
    if jax.default_backend() == "tpu" or cuda_compute_capability() >= 8:
        return "bf16"
    return "fp16" if cuda_compute_capability() >= 7 else "fp32"


def compute_dtype(precision: str) -> DTypeLike:
    """Returns the dtype that a network should compute in under mixed precision.

    A task casts its network's activations to this. The weights, the optimiser state and the loss stay float32.

    Args:
      precision: the config's `precision`: fp32, tf32, bf16, fp16, or auto for the best one on this machine's devices.

    Example:
      >>> import jax.numpy as jnp, jaxtrain
      >>> jnp.ones(3).astype(jaxtrain.compute_dtype("bf16")).dtype.name
      'bfloat16'
    """
    return _DTYPES[resolve_precision(precision)]


def check_fused_attention(config: ConfigDict) -> None:
    if config.model.fused_attention and (
        cuda_compute_capability() < 8 or compute_dtype(config.precision) == jnp.float32
    ):
        raise UsageError("model.fused_attention needs bf16 or fp16, and an NVIDIA GPU since Ampere.")


def matmul_precision(precision: str) -> str:
    """Returns JAX's name for how products of float32 arrays are computed. Those of 16-bit arrays do not depend on it.

    JAX's own default rounds the factors to TF32 on a recent GPU, and to bf16 on a TPU.
    """
    return "tensorfloat32" if precision == "tf32" else "highest"


@contextmanager
def use_matmul_precision(precision: str) -> Iterator[None]:
    """Applies `matmul_precision` in all threads, where JAX's own context manager would miss the prefetching ones."""
    before = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    jax.config.update("jax_default_matmul_precision", matmul_precision(precision))
    try:
        yield
    finally:
        jax.config.update("jax_default_matmul_precision", before)


class LossScale(NamedTuple):
    """The state of dynamic loss scaling. Checkpoints store these field names."""

    value: Array
    good_steps: Array  # The number of finite steps since the last overflow or the last growth.
    replays: Array | None = None  # The number of retries so far in the run, or None if none are allowed.


@dataclass(frozen=True)
class LossScaler:
    """Dynamic loss scaling for fp16, with the rule of PyTorch's GradScaler. The defaults hold the scale at 1.

    The loss is multiplied by the scale before differentiation, so that small gradients do not underflow.

    Attributes:
      initial: the first scale.
      growth: the factor applied to the scale after `interval` consecutive finite steps.
      backoff: the factor applied to the scale after an overflow.
      interval: the number of consecutive finite steps after which the scale grows.
      ceiling: the largest scale, or 0 for no limit.
      replays: how many times in a run an overflowing step is retried with a lower scale instead of being skipped, or -1
        for no limit.
      replays_per_step: the largest number of retries of one step.

    Example:
      >>> import jaxtrain
      >>> scaler = jaxtrain.LossScaler(initial=1024.0, growth=2.0, backoff=0.5)
      >>> float(scaler.adjust(scaler.init(), finite=False).value)
      512.0
    """

    initial: float = 1.0
    growth: float = 1.0
    backoff: float = 1.0
    interval: int = 2000
    ceiling: float = 0.0
    replays: int = 0
    replays_per_step: int = 8

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        """Returns the scaler of the config's `loss_scale` section in fp16, and otherwise one that stays at 1."""
        if resolve_precision(config.precision) != "fp16":
            # `replays` decides the state's structure, which must be the same on any device under `precision=auto`.
            return cls(replays=config.loss_scale.replays)
        return settings_from(cls, config.loss_scale)

    def init(self) -> LossScale:
        """Returns the scale of the first step."""
        return LossScale(jnp.float32(self.initial), jnp.int32(0), jnp.int32(0) if self.replays else None)

    def adjust(self, scale: LossScale, finite: Array) -> LossScale:
        """Returns the scale that follows a step whose gradients were `finite` or not."""
        good_steps = jnp.where(finite, scale.good_steps + 1, 0)
        grown = scale.value * self.growth
        value = jnp.where((good_steps >= self.interval) & jnp.isfinite(grown), grown, scale.value)
        value = jnp.where(finite, value, scale.value * self.backoff)
        return LossScale(jnp.minimum(value, self.ceiling or jnp.inf), good_steps % self.interval, scale.replays)
