"""The recipe as the engine sees it."""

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
from jaxtrain.recipes.reader import model, pretrained
from jaxtrain.recipes.reader.data import Examples, list_split
from jaxtrain.recipes.reader.evaluate import METRICS, Evaluator
from jaxtrain.recipes.reader.inference import Extractor
from jaxtrain.recipes.reader.losses import reader_loss
from jaxtrain.recipes.reader.metrics import NORMALISATIONS
from jaxtrain.recipes.reader.predict import predict

_BOUNDS = {
    **{f"model.fresh.{key}": (1, inf) for key in ("layers", "width", "heads")},
    **dict.fromkeys(("data.generated.train", "data.generated.test", "test.batch_size", "test.top_k"), (1, inf)),
    **dict.fromkeys(("data.max_length", "data.least_length"), (16, inf)),
    **dict.fromkeys(("loss.hard_em_steps", "test.max_words"), (0, inf)),
    **dict.fromkeys(("loss.hard_em_chance", "data.val_share"), (0, 1)),
    "data.passages": (1, 10_000),
}


@metric_may_name_split("test.metric")
@generated_by_default
def make_task(config: ConfigDict) -> Task:
    _check(config)
    training_data, extractor = partial(list_split, config.data, config.data.train_split), Extractor(config)
    tokenizer = cache(
        lambda: config.model.tokenizer or pretrained.packed_tokenizer(config.model.pretrained, training_data)
    )
    terms = Terms(["loss_span", *["loss_auxiliary"] * config.loss.auxiliary], "transformer.embeddings.LayerNorm.scale")
    return Task(
        from_data={
            "model.architecture": partial(pretrained.described_architecture, config.model, tokenizer),
            "model.tokenizer": tokenizer,
        },
        init=partial(model.random_variables, config),
        pretrained=partial(pretrained.pretrained_encoder, config.model.pretrained),
        adapt_tensors=pretrained.adapted,
        objectives={"read": make_objective(config, partial(reader_loss, config), terms=terms)},
        source=partial(Examples, config),
        evaluator=partial(Evaluator, config, extractor),
        metric=config.test.metric,
        higher_is_better=not config.test.metric.endswith("loss"),
        hooks=lambda: [
            Tally(
                "skipped", "data/skipped_questions", "questions were skipped so far, with no answer in their passages"
            )
        ],
        predict=partial(predict, config, extractor),
        score=lambda path: Evaluator(config, extractor).score_file(path),
        score_needs_from_data=False,
        may_change_on_resume=(
            FirstWeightsKey("model.pretrained"),
            "model.rematerialise",
            "data.store",
            "test.batch_size",
        ),
        memory_settings=("model.rematerialise", "data.passages", "data.max_length", "test.batch_size"),
    )


def _check(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    require_choice("test.metric", config.test.metric, METRICS)
    require_choice("test.normalisation", config.test.normalisation or NORMALISATIONS[0], NORMALISATIONS)
    if config.model.fresh.width % config.model.fresh.heads:
        refuse_together(config, "model.fresh.width", "model.fresh.heads", "The heads must share the width equally.")
