"""The loss of one frame. The engine carries the output to the next step, which trains on the clip's next frame."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.recipes.deblur.model import ModelSettings, from_uint8, restore_frame
from jaxtrain.recipes.deblur.pixel_volume import to_grey
from jaxtrain.trees import Variables

Criterion = Callable[[Array], Array]  # From the errors (B, H, W, 3) to the values whose mean is the loss.
_NOISE_FLOOR = 1e-4  # Without it, a flat crop with almost no error would dominate the logarithm's gradient.


def _log_mse(error: Array) -> Array:
    """Returns each frame's negative PSNR (B,), up to a scale and a shift."""
    return jnp.log(jnp.square(error).mean((1, 2, 3)) + _NOISE_FLOOR)


CRITERIA: dict[str, Criterion] = {"mse": jnp.square, "mae": jnp.abs, "psnr": _log_mse}


def carry_shapes(crop: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of what each clip hands to the next step: the output in grey, and its frame's stamp."""
    return {"grey": jax.ShapeDtypeStruct((crop, crop), jnp.float32), "stamp": jax.ShapeDtypeStruct((), jnp.int32)}


def frame_loss(
    model: ModelSettings, criterion: Criterion, variables: Variables, batch: Batch, context: Context
) -> Loss:
    # The stamps are not consecutive at a clip's start, after a skipped step, or after a rollback.
    has_last_output = context.carry["stamp"] + 1 == batch["stamp"]
    output = restore_frame(model, variables, batch["blurry"], context.carry["grey"], has_last_output)
    sharp = from_uint8(batch["sharp"])
    error = output - sharp
    input_error = from_uint8(batch["blurry"][:, 1]) - sharp
    metrics = {"mse": (error**2).mean(), "input_mse": (input_error**2).mean(), "carried": has_last_output.mean()}
    carry = {"grey": to_grey(output), "stamp": batch["stamp"]}
    return Loss(criterion(error).mean(), metrics, carry=carry)
