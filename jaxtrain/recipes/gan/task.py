"""Builds the `Task` of Lightweight GAN, and checks its settings."""

from functools import partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import with_overrides
from jaxtrain.config.validation import require_bounds
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Objective, Task
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.gan import metrics
from jaxtrain.recipes.gan.augment import AUGMENTATIONS
from jaxtrain.recipes.gan.data import PIL_MODES, SquareImages
from jaxtrain.recipes.gan.evaluate import Evaluator
from jaxtrain.recipes.gan.generator import CHANNEL_GATES
from jaxtrain.recipes.gan.losses import LossSettings, discriminator_loss, generator_loss
from jaxtrain.recipes.gan.model import random_variables
from jaxtrain.recipes.gan.pictures import DrawSamples, preview_augmentations
from jaxtrain.recipes.gan.predict import export_programs, predict

_IMAGE_SIZES = (32, 64, 128, 256, 512, 1024)
_BOUNDS = {
    "model.attention_heads": (1, inf),
    "discriminator.lr_scale": (0, inf),
    "loss.penalty": (0, inf),
    "loss.penalty_every": (1, inf),
    "loss.top_k_decay": (0, 1),
    "loss.top_k_least": (0.01, 1),
    "augment.chance": (-1, 1),
    "data.crop_chance": (0, 1),
    "data.images": (0, inf),
    "data.generated.train": (1, inf),
    "test.batch_size": (1, inf),
    "test.seed": (0, inf),
    "test.early_steps": (0, inf),
    "test.early_picture_every": (0, inf),
    "test.images": (2, 10**6),
    "test.samples": (0, 10**6),
    "test.grid": (1, 16),
    "test.interpolation_frames": (0, 1000),
}


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check_settings(config)
    settings = LossSettings.from_config(config)
    return Task(
        from_data={"data.images": lambda: len(SquareImages.for_training(config.data))},
        weights_depend_on=("model.antialias",),
        init=partial(random_variables, settings.model),
        objectives={
            "discriminator": _discriminator_objective(config, settings),
            "generator": make_objective(config, partial(generator_loss, settings), trains=("generator.*",)),
        },
        phase=settings.has_penalty_at,
        source=partial(SquareImages.for_training, config.data),
        evaluator=partial(Evaluator, config),
        metric=metrics.metric_name(config.test),
        higher_is_better=False,
        hooks=lambda: [DrawSamples()],
        preview=partial(preview_augmentations, config),
        predict=partial(predict, config),
        programs=partial(export_programs, config),
        score=lambda folder: Evaluator(config).score_folder(folder),
        may_change_on_resume=("test.batch_size",),
        memory_settings=("data.size", "model.widest", "test.batch_size"),
    )


def _discriminator_objective(config: ConfigDict, settings: LossSettings) -> Objective:
    """Returns an objective with the generator's optimiser settings, but with its learning rate scaled."""
    scale = config.discriminator.lr_scale
    scaled_config = with_overrides(config, {key: config[key] * scale for key in ("optimizer.lr", "schedule.min_lr")})
    loss = partial(discriminator_loss, settings)
    return make_objective(scaled_config, loss, trains=("discriminator.*", "decoders.*"))


def _check_settings(config: ConfigDict) -> None:
    model = config.model
    require_bounds(config, _BOUNDS)
    require_choice("data.colours", config.data.colours, PIL_MODES)
    require_choice("model.gate", model.gate, CHANNEL_GATES)
    for kind in config.augment.kinds:
        require_choice("entry of augment.kinds", kind, AUGMENTATIONS)
    metrics.extractor_factory(config.test)
    map_sides = {4, 8, 16, *_IMAGE_SIZES}
    for key, is_valid, requirement in (
        ("data.size", config.data.size in _IMAGE_SIZES, "a power of two from 32 to 1024"),
        ("model.attention", set(model.attention) <= map_sides, "a list of powers of two from 4 to 1024"),
        ("model.logit_side", model.logit_side in (1, 5), "1 or 5"),
        ("model.widest", model.widest > 0 and model.widest % 8 == 0, "a positive multiple of 8"),
        ("model.latent_size", model.latent_size > 0 and model.latent_size % 2 == 0, "a positive even number"),
    ):
        if not is_valid:
            raise UsageError(f"{key} must be {requirement}, not {config[key]}.")
