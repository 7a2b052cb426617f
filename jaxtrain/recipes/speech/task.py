"""The recipe as the engine sees it."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together, require_bounds, require_ranges
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.hooks.tally import Tally
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.recurrent import CELLS
from jaxtrain.recipes.speech import features, model
from jaxtrain.recipes.speech.corpus import list_split, unit_of
from jaxtrain.recipes.speech.data import Examples, with_statistics
from jaxtrain.recipes.speech.evaluate import Evaluator
from jaxtrain.recipes.speech.inference import Listener
from jaxtrain.recipes.speech.losses import speech_loss
from jaxtrain.recipes.speech.pictures import training_batch
from jaxtrain.recipes.speech.predict import predict

_RANGES = {
    "tempo": (0.7, 2),
    "gain_db": (-60, 60),
    "pitch_cents": (-500, 500),
    "snr_db": (-20, 200),
    "background_level": (0, 10),
}
_BOUNDS = {
    **{f"augment.{key}": (0, 1) for key in ("voice_chance", "white_chance", "background_chance", "spectrum.chance")},
    **{f"augment.spectrum.{key}": (0, inf) for key in ("bins", "frames", "masks", "warp")},
    **{f"model.conv.{key}": (key != "bin_padding", 4096) for key in model.CONV_KEYS},
    **dict.fromkeys(("model.rnn.width", "model.rnn.layers", "test.batch_size", "data.least_frames"), (1, inf)),
    **dict.fromkeys(("data.generated.train", "data.generated.test", "features.window_ms", "features.hop_ms"), (1, inf)),
    **dict.fromkeys(("test.beam", "data.max_seconds"), (0, inf)),
    "features.rate": (2000, 192_000),
    "model.dropout": (0, 0.99),
    "data.val_share": (0, 0.99),
}
_CHOICES = {"features.kind": features.KINDS, "model.rnn.kind": tuple(CELLS), "model.blank": ("first", "last")}
_CHOICES |= {"loss.reduction": ("mean", "sum"), "data.unit": ("", "character", "label")}


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check(config)
    training, listener = cache(partial(list_split, config.data, config.data.train_split)), Listener(config)
    return Task(
        from_data={
            "data.vocabulary": lambda: sorted({label for x in training() for label in x.text}),
            "data.unit": lambda: unit_of(training()),
        },
        weights_depend_on=("features.*", "data.vocabulary", "model.blank", "model.start_and_end", "model.conv.*"),
        init=partial(model.random_variables, config),
        prepare=partial(with_statistics, config),
        replaceable_tensors=("fc.*",),
        objectives={"ctc": make_objective(config, partial(speech_loss, config))},
        source=partial(Examples, config),
        evaluator=lambda: Evaluator(config, listener).checked(),
        metric=config.test.metric,
        higher_is_better=False,
        hooks=lambda: [
            Tally("too_short", "data/too_short", "utterances were skipped so far, as too short for their labels")
        ],
        pictures=lambda variables, batch: training_batch(listener, batch, variables),
        preview=partial(training_batch, listener),
        predict=partial(predict, config, listener),
        score=lambda path: Evaluator(config, listener).score_file(path),
        score_needs_from_data=False,
        may_change_on_resume=("test.batch_size",),
        memory_settings=("model.rnn.width", "test.batch_size"),
    )


def _check(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    require_ranges(config, {f"augment.{key}": limits for key, limits in _RANGES.items()})
    for key, valid in _CHOICES.items():
        require_choice(key, config[key], valid)
    metrics = ["CER", "loss", *["WER"] * (config.data.unit != "label")]
    require_choice("test.metric", config.test.metric, metrics)
    for group, keys in (("model.conv", model.CONV_KEYS), ("augment.spectrum", ("masks", "bins", "frames"))):
        for key in keys:
            if len(config[group][key]) != len(config[group][keys[0]]):
                refuse_together(config, f"{group}.{key}", f"{group}.{keys[0]}", "They must be equally long.")
    if config.features.hop_ms > config.features.window_ms:
        refuse_together(config, "features.hop_ms", "features.window_ms", "Frames must not leave gaps.")
    conv, left = config.model.conv, features.bins(config.features)
    for size, stride, padding in zip(conv.bins, conv.bin_strides, conv.bin_padding, strict=True):
        if (left := (left + 2 * padding - size) // stride + 1) < 1:
            refuse_together(config, "model.conv.bins", "features.kind", "The kernels are wider than the features.")
