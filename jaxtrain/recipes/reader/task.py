"""Builds the `Task` of extractive question answering, and checks its settings."""

from functools import cache, partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together, require_bounds
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.hooks.tally import Tally
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.splits import metric_may_name_split
from jaxtrain.engine.task import FirstWeightsKey, Task, Terms
from jaxtrain.errors import require_choice
from jaxtrain.recipes.reader import pretrained
from jaxtrain.recipes.reader.data import TrainingQuestions, load_split
from jaxtrain.recipes.reader.evaluate import METRICS, Evaluator
from jaxtrain.recipes.reader.inference import SpanPredictor
from jaxtrain.recipes.reader.losses import LossSettings, reader_loss
from jaxtrain.recipes.reader.metrics import NORMALISATIONS
from jaxtrain.recipes.reader.model import random_variables
from jaxtrain.recipes.reader.predict import predict

_BOUNDS = {
    "model.fresh.layers": (1, inf),
    "model.fresh.width": (1, inf),
    "model.fresh.heads": (1, inf),
    "loss.hard_em_steps": (0, inf),
    "loss.hard_em_chance": (0, 1),
    "data.val_share": (0, 1),
    "data.passages": (1, 10_000),
    "data.max_length": (16, inf),
    "data.least_length": (16, inf),
    "data.generated.train": (1, inf),
    "data.generated.test": (1, inf),
    "test.top_k": (1, inf),
    "test.max_words": (0, inf),
    "test.batch_size": (1, inf),
}
_SKIPPED_WARNING = "questions were skipped so far, with no answer in their passages"


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check_settings(config)
    settings = LossSettings.from_config(config)
    predictor = SpanPredictor(config)

    @cache  # The architecture of a new encoder needs the tokenizer too.
    def packed_tokenizer() -> str:
        load_training_corpus = partial(load_split, config.data, config.data.train_split)
        return config.model.tokenizer or pretrained.pack_tokenizer(config.model.pretrained, load_training_corpus)

    term_names = ["loss_span", "loss_auxiliary"] if settings.auxiliary else ["loss_span"]
    terms = Terms(term_names, shared="transformer.embeddings.LayerNorm.scale")
    return Task(
        from_data={
            "model.architecture": partial(pretrained.describe_architecture, config.model, packed_tokenizer),
            "model.tokenizer": packed_tokenizer,
        },
        init=partial(random_variables, settings.model),
        pretrained=partial(pretrained.load_pretrained_encoder, config.model.pretrained),
        adapt_tensors=pretrained.adapt_original_tensors,
        objectives={"read": make_objective(config, partial(reader_loss, settings), terms=terms)},
        source=partial(TrainingQuestions, config),
        evaluator=partial(Evaluator, config, predictor),
        metric=config.test.metric,
        higher_is_better=not config.test.metric.endswith("loss"),
        hooks=lambda: [Tally("skipped", "data/skipped_questions", _SKIPPED_WARNING)],
        predict=partial(predict, config, predictor),
        score=lambda path: Evaluator(config, predictor).score_file(path),
        score_needs_from_data=False,
        may_change_on_resume=(
            FirstWeightsKey("model.pretrained"),
            "model.rematerialise",
            "data.store",
            "test.batch_size",
        ),
        memory_settings=("model.rematerialise", "data.passages", "data.max_length", "test.batch_size"),
    )


def _check_settings(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    require_choice("test.metric", config.test.metric, METRICS)
    if config.test.normalisation:
        require_choice("test.normalisation", config.test.normalisation, NORMALISATIONS)
    if config.model.fresh.width % config.model.fresh.heads:
        refuse_together(config, "model.fresh.width", "model.fresh.heads", "The heads must share the width equally.")
