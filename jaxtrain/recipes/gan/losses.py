"""The two objectives. The signs are the original's: logits are low for real images and high for generated ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.recipes.gan import augment
from jaxtrain.recipes.gan.discriminator import Verdict
from jaxtrain.recipes.gan.model import Gan, make_model
from jaxtrain.trees import Variables


def is_penalised(config: ConfigDict, step: int) -> bool:
    """The task's phase."""
    return bool(config.loss.penalty) and step % config.loss.penalty_every == 0


def discriminator_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    model, context = make_model(config), context.drawing_for("discriminator")
    real, count = batch["image"] / jnp.float32(255), len(batch["image"])
    fake, mutable = _generated(config, variables, context)

    def judged(variables: Variables, images: Array) -> Any:
        return model.apply(variables, images, method=Gan.judge)

    def as_seen(real: Array) -> Array:
        return _augmented(config, real, context.drawing_for("real"))

    seen = as_seen(real)
    verdict = judged(variables, jnp.concatenate([seen, _augmented(config, fake, context.drawing_for("fake"))]))
    hinge, shape_hinge = ((jax.nn.relu(1 + x[:count]) + jax.nn.relu(1 - x[count:])).mean() for x in verdict[:2])
    maps, quadrant = jax.tree.map(lambda x: x[:count], verdict.maps), jax.random.randint(_batch_key(context), (), 0, 4)
    error: Any = model.apply(variables, seen, maps, quadrant, method=Gan.reconstruction_error)

    value, metrics = hinge + shape_hinge + error, {"hinge": hinge, "shape_hinge": shape_hinge, "reconstruction": error}
    if not context.phase:
        return Loss(value, metrics, mutable)

    # As large as what the hinge sends back, so that a loss scale that suits the one suits the other.
    scale = jnp.maximum(context.loss_scale / (count * config.model.logit_side**2), 1)

    def penalty(params: Any) -> Array:
        own = variables | {"params": params}
        return config.loss.penalty * gradient_penalty(lambda x: judged(own, as_seen(x)), real, scale)

    # What the scale may have caused must skip the update and lower it, or the penalty would stay out for good.
    term, is_used = unless_not_finite(penalty, variables["params"], regardless=scale > 1)
    return Loss(value + term, metrics | {"penalty": Average(term, is_used.astype(jnp.int32))}, mutable)


def gradient_penalty(judge: Callable[[Array], Verdict], images: Array, scale: Array | float) -> Array:
    """The mean of (|g| - 1)^2, where g is the gradient of all of an image's logits by the image."""
    (logits, shape_logit), backward = jax.vjp(lambda x: tuple(judge(x)[:2]), images)
    [gradients] = backward((jnp.full_like(logits, scale), jnp.full_like(shape_logit, scale)))
    return jnp.square(optax.safe_norm(gradients.reshape(len(images), -1) / scale, 0, axis=1) - 1).mean()


def unless_not_finite(function: Callable[[Any], Array], params: Any, regardless: Array) -> tuple[Array, Array]:
    """The function's value and whether it is used: if finite, or `regardless`. If not, it and its gradient are zero.

    A `where` on the value alone would let NaN through backwards, so a token carries the decision to the parameters.
    """
    params, token = _with_token(params)
    value = function(params)
    used = jnp.isfinite(value) | regardless
    return jnp.where(used, value + token, 0), used


@jax.custom_vjp
def _with_token(params: Any) -> tuple[Any, Array]:
    return params, jnp.float32(0)


def _only_if_token_was_used(_: None, cotangents: tuple[Any, Array]) -> tuple[Any]:
    gradients, of_token = cotangents
    return (jax.tree.map(lambda x: jnp.where(of_token != 0, x, 0), gradients),)


_with_token.defvjp(lambda params: (_with_token(params), None), _only_if_token_was_used)


def generator_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    context = context.drawing_for("generator")
    fake, mutable = _generated(config, variables, context)
    seen = _augmented(config, fake, context.drawing_for("fake"))
    verdict: Any = make_model(config).apply(variables, seen, method=Gan.judge)
    epochs = context.step * (config.batch_size / max(config.data.images, 1))
    share = jnp.maximum(config.loss.top_k_decay**epochs, config.loss.top_k_least)
    return Loss(mean_of_lowest(verdict.logits.mean(1) + verdict.shape_logit[:, 0], share, context.axis), {}, mutable)


def mean_of_lowest(scores: Array, share: Array, axis: str | None) -> Array:
    """Top-k training (Sinha et al., 2020): of all devices' scores (B,), that share, rounded up."""
    scores = lax.all_gather(scores, axis, tiled=True) if axis else scores
    count = jnp.ceil(len(scores) * share - 1e-4)  # Ten times a float32 0.6 is just over six.
    return (scores * (jnp.argsort(jnp.argsort(scores)) < count)).sum() / count


def _generated(config: ConfigDict, variables: Variables, context: Context) -> Any:
    """Images, and the BatchNorm statistics that they leave."""
    latents = jax.vmap(lambda key: jax.random.normal(key, (config.model.latent_size,)))(context.keys)
    with evaluation_mode(config.optimizer.frozen):
        return make_model(config, context.axis).apply(variables, latents, method=Gan.generate, mutable=["batch_stats"])


def _augmented(config: ConfigDict, images: Array, context: Context) -> Array:
    return augment.augmented(images, config.augment.kinds, augment.chance(config), context.keys, _batch_key(context))


def _batch_key(context: Context) -> Array:
    """One for this micro-batch on all devices, from its first example's."""
    own = jax.random.key_data(context.keys[0])
    first = jax.random.wrap_key_data(lax.all_gather(own, context.axis)[0] if context.axis else own)
    return jax.random.fold_in(first, 2**30)
