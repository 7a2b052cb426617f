"""One frame's error. The engine carries its output to the next step, which has the next frame."""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.recipes.deblur.model import restored, signed
from jaxtrain.recipes.deblur.pixel_volume import grey
from jaxtrain.trees import Variables

_NOISE_FLOOR = 1e-4  # Keeps a flat crop, which has no error to lose, from ruling the gradient.
LOSSES = {
    "mse": jnp.square,
    "mae": jnp.abs,
    "psnr": lambda error: jnp.log(jnp.square(error).mean((1, 2, 3)) + _NOISE_FLOOR),
}


def carry_shapes(config: ConfigDict) -> dict[str, jax.ShapeDtypeStruct]:
    side = config.data.crop
    return {"grey": jax.ShapeDtypeStruct((side, side), jnp.float32), "stamp": jax.ShapeDtypeStruct((), jnp.int32)}


def frame_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    """The stamps differ at a clip's start, after a skipped step and after a rollback."""
    follows = context.carry["stamp"] + 1 == batch["stamp"]
    output, sharp = restored(config, variables, batch["blurry"], context.carry["grey"], follows), signed(batch["sharp"])
    errors = {"mse": output - sharp, "input_mse": signed(batch["blurry"][:, 1]) - sharp}
    metrics = {name: (x**2).mean() for name, x in errors.items()} | {"carried": follows.mean()}
    carry = {"grey": grey(output), "stamp": batch["stamp"]}
    return Loss(LOSSES[config.loss.name](errors["mse"]).mean(), metrics, carry=carry)
