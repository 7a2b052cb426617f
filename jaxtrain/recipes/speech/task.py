"""Builds the `Task` of speech recognition, and checks its settings."""

from collections.abc import Sequence
from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.config.validation import refuse_together, require_bounds, require_ranges
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.hooks.tally import Tally
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.recurrent import CELLS
from jaxtrain.recipes.speech import features
from jaxtrain.recipes.speech.corpus import Utterance, detect_unit, list_split
from jaxtrain.recipes.speech.data import TrainingUtterances, measure_feature_statistics
from jaxtrain.recipes.speech.evaluate import Evaluator
from jaxtrain.recipes.speech.inference import Transcriber
from jaxtrain.recipes.speech.losses import LossSettings, speech_loss
from jaxtrain.recipes.speech.model import random_variables
from jaxtrain.recipes.speech.pictures import draw_batch
from jaxtrain.recipes.speech.predict import predict

_BOUNDS = {
    "features.rate": (2000, 192_000),
    "features.window_ms": (1, inf),
    "features.hop_ms": (1, inf),
    "model.conv.channels": (1, 4096),
    "model.conv.frames": (1, 4096),
    "model.conv.bins": (1, 4096),
    "model.conv.frame_strides": (1, 4096),
    "model.conv.bin_strides": (1, 4096),
    "model.conv.bin_padding": (0, 4096),
    "model.rnn.width": (1, inf),
    "model.rnn.layers": (1, inf),
    "model.dropout": (0, 0.99),
    "data.val_share": (0, 0.99),
    "data.max_seconds": (0, inf),
    "data.least_frames": (1, inf),
    "data.generated.train": (1, inf),
    "data.generated.test": (1, inf),
    "augment.voice_chance": (0, 1),
    "augment.white_chance": (0, 1),
    "augment.background_chance": (0, 1),
    "augment.spectrum.chance": (0, 1),
    "augment.spectrum.bins": (0, inf),
    "augment.spectrum.frames": (0, inf),
    "augment.spectrum.masks": (0, inf),
    "augment.spectrum.warp": (0, inf),
    "test.beam": (0, inf),
    "test.batch_size": (1, inf),
}
_RANGE_BOUNDS = {
    "augment.tempo": (0.7, 2),
    "augment.gain_db": (-60, 60),
    "augment.pitch_cents": (-500, 500),
    "augment.snr_db": (-20, 200),
    "augment.background_level": (0, 10),
}
_CHOICES = {
    "features.kind": features.KINDS,
    "model.rnn.kind": tuple(CELLS),
    "model.blank": ("first", "last"),
    "loss.reduction": ("mean", "sum"),
    "data.unit": ("", "character", "label"),
}
_PER_LAYER_KEYS = ("channels", "frames", "bins", "frame_strides", "bin_strides", "bin_padding")
_PER_POLICY_KEYS = ("masks", "bins", "frames")
_TOO_SHORT_WARNING = "utterances were skipped so far, as too short for their labels"


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check_settings(config)
    settings = LossSettings.from_config(config)
    transcriber = Transcriber(config)
    list_training_split = cache(partial(list_split, config.data, config.data.train_split))
    return Task(
        from_data={
            "data.vocabulary": lambda: _collect_labels(list_training_split()),
            "data.unit": lambda: detect_unit(list_training_split()),
        },
        weights_depend_on=("features.*", "data.vocabulary", "model.blank", "model.start_and_end", "model.conv.*"),
        init=partial(random_variables, settings.model),
        prepare=partial(measure_feature_statistics, config),
        replaceable_tensors=("fc.*",),
        objectives={"ctc": make_objective(config, partial(speech_loss, settings))},
        source=partial(TrainingUtterances, config),
        evaluator=partial(_open_evaluator, config, transcriber),
        metric=config.test.metric,
        higher_is_better=False,
        hooks=lambda: [Tally("too_short", "data/too_short", _TOO_SHORT_WARNING)],
        pictures=lambda variables, batch: draw_batch(transcriber, batch, variables),
        preview=partial(draw_batch, transcriber),
        predict=partial(predict, config, transcriber),
        score=lambda path: Evaluator(config, transcriber).score_file(path),
        score_needs_from_data=False,
        may_change_on_resume=("test.batch_size",),
        memory_settings=("model.rnn.width", "test.batch_size"),
    )


def _collect_labels(utterances: Sequence[Utterance]) -> list[str]:
    return sorted({label for utterance in utterances for label in utterance.text})


def _open_evaluator(config: ConfigDict, transcriber: Transcriber) -> Evaluator:
    evaluator = Evaluator(config, transcriber)
    evaluator.check_audio()
    return evaluator


def _check_settings(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    require_ranges(config, _RANGE_BOUNDS)
    for key, choices in _CHOICES.items():
        require_choice(key, config[key], choices)
    metrics = ["CER", "loss"] if config.data.unit == "label" else ["CER", "loss", "WER"]
    require_choice("test.metric", config.test.metric, metrics)
    _require_equal_lengths(config, "model.conv", _PER_LAYER_KEYS)
    _require_equal_lengths(config, "augment.spectrum", _PER_POLICY_KEYS)
    if config.features.hop_ms > config.features.window_ms:
        refuse_together(config, "features.hop_ms", "features.window_ms", "Frames must not leave gaps.")
    _require_kernels_fit(config)


def _require_equal_lengths(config: ConfigDict, section: str, names: Sequence[str]) -> None:
    first_key, *other_keys = (f"{section}.{name}" for name in names)
    for key in other_keys:
        if len(config[key]) != len(config[first_key]):
            refuse_together(config, key, first_key, "They must be equally long.")


def _require_kernels_fit(config: ConfigDict) -> None:
    """Refuses convolutions that would leave no frequency bin."""
    conv = config.model.conv
    bin_count = settings_from(features.FeatureSettings, config.features).bin_count
    for size, stride, padding in zip(conv.bins, conv.bin_strides, conv.bin_padding, strict=True):
        bin_count = (bin_count + 2 * padding - size) // stride + 1
        if bin_count < 1:
            refuse_together(config, "model.conv.bins", "features.kind", "The kernels are wider than the features.")
