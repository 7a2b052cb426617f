"""The discriminator's gradient penalty, and a way to drop a loss term that is not finite."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxtrain.recipes.gan.discriminator import DiscriminatorOutput


def gradient_penalty(
    discriminate: Callable[[Array], DiscriminatorOutput], images: Array, scale: Array | float
) -> Array:
    """Returns the mean of (|g| - 1)^2, where g is the gradient of the sum of an image's logits with respect to it.

    The backward pass is multiplied by `scale` and its result divided by it, so that it does not underflow in fp16.
    """

    def all_logits(images: Array) -> tuple[Array, Array]:
        output = discriminate(images)
        return output.logits, output.shape_logit

    (logits, shape_logit), backward = jax.vjp(all_logits, images)
    [gradients] = backward((jnp.full_like(logits, scale), jnp.full_like(shape_logit, scale)))
    norms = optax.safe_norm(gradients.reshape(len(images), -1) / scale, 0, axis=1)
    return jnp.square(norms - 1).mean()


def drop_if_not_finite(function: Callable[[Any], Array], params: Any, always_keep: Array) -> tuple[Array, Array]:
    """Returns `function(params)` and whether it was kept. A dropped value is zero, and so is its gradient.

    A `where` on the value alone would let NaN through in the backward pass. The value therefore gets a zero token
    added, whose cotangent tells the backward pass of the parameters whether the value was kept.
    """
    params, token = _attach_token(params)
    value = function(params)
    is_kept = jnp.isfinite(value) | always_keep
    return jnp.where(is_kept, value + token, 0), is_kept


@jax.custom_vjp
def _attach_token(params: Any) -> tuple[Any, Array]:
    return params, jnp.float32(0)


def _attach_token_forward(params: Any) -> tuple[tuple[Any, Array], None]:
    return _attach_token(params), None


def _attach_token_backward(_: None, cotangents: tuple[Any, Array]) -> tuple[Any]:
    gradients, token_cotangent = cotangents
    return (jax.tree.map(lambda gradient: jnp.where(token_cotangent != 0, gradient, 0), gradients),)


_attach_token.defvjp(_attach_token_forward, _attach_token_backward)
