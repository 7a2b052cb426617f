"""The discriminator's and the generator's losses.

The signs are the original's, and the reverse of the usual hinge loss: logits are low for real images.
"""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.recipes.gan import augment
from jaxtrain.recipes.gan.discriminator import DiscriminatorOutput
from jaxtrain.recipes.gan.model import Gan, ModelSettings, make_model
from jaxtrain.recipes.gan.penalty import drop_if_not_finite, gradient_penalty
from jaxtrain.trees import Variables


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` and `augment` sections, and the other settings that the losses depend on."""

    penalty: float
    penalty_every: int
    top_k_decay: float
    top_k_least: float
    augment_kinds: tuple[str, ...]
    augment_chance: float
    epochs_per_step: float
    model: ModelSettings

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        augment_chance = config.augment.chance
        if augment_chance < 0:
            augment_chance = augment.default_chance(config.data.images)
        return settings_from(
            cls,
            config.loss,
            augment_kinds=tuple(config.augment.kinds),
            augment_chance=augment_chance,
            epochs_per_step=config.batch_size / max(config.data.images, 1),
            model=ModelSettings.from_config(config),
        )

    def has_penalty_at(self, step: int) -> bool:
        """Returns whether the step applies the gradient penalty. This is the task's phase."""
        return bool(self.penalty) and step % self.penalty_every == 0


def discriminator_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    """Returns both hinge losses plus the decoders' error and, in some steps, the gradient penalty."""
    context = context.drawing_for("discriminator")
    real = batch["image"] / jnp.float32(255)
    fake, mutable = _generate(settings, variables, context)
    augmented_real = _augment(settings, real, context.drawing_for("real"))
    augmented_fake = _augment(settings, fake, context.drawing_for("fake"))
    output = _discriminate(settings, variables, jnp.concatenate([augmented_real, augmented_fake]))
    hinge = _hinge_loss(output.logits, len(real))
    shape_hinge = _hinge_loss(output.shape_logit, len(real))

    real_maps = jax.tree.map(lambda maps: maps[: len(real)], output.maps)
    quadrant = jax.random.randint(_micro_batch_key(context), (), 0, 4)
    model = make_model(settings.model)
    reconstruction: Any = model.apply(variables, augmented_real, real_maps, quadrant, method=Gan.reconstruction_error)

    total = hinge + shape_hinge + reconstruction
    metrics = {"hinge": hinge, "shape_hinge": shape_hinge, "reconstruction": reconstruction}
    if context.phase:
        penalty, is_kept = _weighted_penalty(settings, variables, real, context)
        total += penalty
        metrics["penalty"] = Average(penalty, is_kept.astype(jnp.int32))
    return Loss(total, metrics, mutable)


def _hinge_loss(logits: Array, real_count: int) -> Array:
    """Returns the hinge loss of logits (2B, N): those of the real images, followed by those of the generated ones."""
    return (jax.nn.relu(1 + logits[:real_count]) + jax.nn.relu(1 - logits[real_count:])).mean()


def _weighted_penalty(
    settings: LossSettings, variables: Variables, real: Array, context: Context
) -> tuple[Array, Array]:
    """Returns the weighted gradient penalty at real images, taken through their augmentation, and whether it counts."""
    # This is the size of the hinge loss's scaled cotangents, so a loss scale that suits the hinge suits the penalty.
    scale = jnp.maximum(context.loss_scale / (len(real) * settings.model.logit_side**2), 1)

    def penalty(params: Any) -> Array:
        def discriminate(images: Array) -> DiscriminatorOutput:
            augmented = _augment(settings, images, context.drawing_for("real"))
            return _discriminate(settings, variables | {"params": params}, augmented)

        return settings.penalty * gradient_penalty(discriminate, real, scale)

    # An overflow that the scale may have caused must skip the update and lower the scale. If it were dropped instead,
    # the scale would stay too high, and the penalty would be left out for good.
    return drop_if_not_finite(penalty, variables["params"], always_keep=scale > 1)


def generator_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    """Returns the mean logit of the generated images that look most real. The batch's images are not used."""
    context = context.drawing_for("generator")
    fake, mutable = _generate(settings, variables, context)
    output = _discriminate(settings, variables, _augment(settings, fake, context.drawing_for("fake")))
    epochs = context.step * settings.epochs_per_step
    fraction = jnp.maximum(settings.top_k_decay**epochs, settings.top_k_least)
    scores = output.logits.mean(1) + output.shape_logit[:, 0]
    return Loss(mean_of_lowest(scores, fraction, context.axis), {}, mutable)


def mean_of_lowest(scores: Array, fraction: Array, axis: str | None) -> Array:
    """Returns the mean of the lowest `fraction` of all devices' scores (B,): top-k training (Sinha et al., 2020)."""
    if axis:
        scores = lax.all_gather(scores, axis, tiled=True)
    count = jnp.ceil(len(scores) * fraction - 1e-4)  # Without the margin, ten times a float32 0.6 would round up to 7.
    ranks = jnp.argsort(jnp.argsort(scores))
    return (scores * (ranks < count)).sum() / count


def _generate(settings: LossSettings, variables: Variables, context: Context) -> Any:
    """Returns an image (B, S, S, C) from a new latent for each example, and the updated BatchNorm statistics."""
    latents = jax.vmap(lambda key: jax.random.normal(key, (settings.model.latent_size,)))(context.keys)
    model = make_model(settings.model, context.axis)
    return model.apply(variables, latents, method=Gan.generate, mutable=["batch_stats"])


def _discriminate(settings: LossSettings, variables: Variables, images: Array) -> DiscriminatorOutput:
    return make_model(settings.model).apply(variables, images, method=Gan.discriminate)  # type: ignore[return-value]


def _augment(settings: LossSettings, images: Array, context: Context) -> Array:
    batch_key = _micro_batch_key(context)
    return augment.augment_batch(images, settings.augment_kinds, settings.augment_chance, context.keys, batch_key)


def _micro_batch_key(context: Context) -> Array:
    """Returns a key that all devices share and that differs between micro-batches, from the first example's key."""
    key_data = jax.random.key_data(context.keys[0])
    if context.axis:
        key_data = lax.all_gather(key_data, context.axis)[0]
    return jax.random.fold_in(jax.random.wrap_key_data(key_data), 2**30)
