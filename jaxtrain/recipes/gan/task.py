"""The recipe as the engine sees it."""

from functools import partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import with_overrides
from jaxtrain.config.validation import require_bounds
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Task
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.gan import augment, losses, metrics
from jaxtrain.recipes.gan.data import MODES, Images
from jaxtrain.recipes.gan.evaluate import Evaluator
from jaxtrain.recipes.gan.generator import CHANNEL_GATES
from jaxtrain.recipes.gan.model import random_variables
from jaxtrain.recipes.gan.pictures import DrawSamples, augmentation_preview
from jaxtrain.recipes.gan.predict import predict, programs

_SIZES = [2**power for power in range(5, 11)]
_BOUNDS = {
    **dict.fromkeys(
        ("model.attention_heads", "loss.penalty_every", "data.generated.train", "test.batch_size"), (1, inf)
    ),
    **dict.fromkeys(("loss.penalty", "discriminator.lr_scale", "data.images", "test.seed"), (0, inf)),
    **dict.fromkeys(("test.early_steps", "test.early_picture_every"), (0, inf)),
    **dict.fromkeys(("loss.top_k_decay", "data.crop_chance"), (0, 1)),
    "loss.top_k_least": (0.01, 1),
    "augment.chance": (-1, 1),
    "test.images": (2, 10**6),
    "test.samples": (0, 10**6),
    "test.grid": (1, 16),
    "test.interpolation_frames": (0, 1000),
}


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check(config)
    scale = config.discriminator.lr_scale
    own_rate = {key: config[key] * scale for key in ("optimizer.lr", "schedule.min_lr")}
    return Task(
        from_data={"data.images": lambda: len(Images.for_training(config.data))},
        weights_depend_on=("model.antialias",),
        init=partial(random_variables, config),
        objectives={
            "discriminator": make_objective(
                with_overrides(config, own_rate),
                partial(losses.discriminator_loss, config),
                trains=("discriminator.*", "decoders.*"),
            ),
            "generator": make_objective(config, partial(losses.generator_loss, config), trains=("generator.*",)),
        },
        phase=partial(losses.is_penalised, config),
        source=partial(Images.for_training, config.data),
        evaluator=partial(Evaluator, config),
        metric=metrics.metric_name(config.test),
        higher_is_better=False,
        hooks=lambda: [DrawSamples()],
        preview=partial(augmentation_preview, config),
        predict=partial(predict, config),
        programs=partial(programs, config),
        score=lambda folder: Evaluator(config).score_folder(folder),
        may_change_on_resume=("test.batch_size",),
        memory_settings=("data.size", "model.widest", "test.batch_size"),
    )


def _check(config: ConfigDict) -> None:
    model = config.model
    require_bounds(config, _BOUNDS)
    require_choice("data.colours", config.data.colours, MODES)
    require_choice("model.gate", model.gate, CHANNEL_GATES)
    for kind in config.augment.kinds:
        require_choice("entry of augment.kinds", kind, augment.KINDS)
    metrics.extractor_builder(config.test)
    for key, valid, needed in (
        ("data.size", config.data.size in _SIZES, "a power of two from 32 to 1024"),
        ("model.attention", set(model.attention) <= {4, 8, 16, *_SIZES}, "a list of powers of two from 4 to 1024"),
        ("model.logit_side", model.logit_side in (1, 5), "1 or 5"),
        ("model.widest", model.widest > 0 and model.widest % 8 == 0, "a positive multiple of 8"),
        ("model.latent_size", model.latent_size > 0 and model.latent_size % 2 == 0, "a positive even number"),
    ):
        if not valid:
            raise UsageError(f"{key} must be {needed}, not {config[key]}.")
