"""The recipe as the engine sees it."""

from functools import partial

from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.optimizer import make_objective
from jaxtrain.engine.task import Task, Variables
from jaxtrain.recipes.vos.catalogue import pack
from jaxtrain.recipes.vos.checks import check_config
from jaxtrain.recipes.vos.data import ClipSource
from jaxtrain.recipes.vos.datasets import training_sets
from jaxtrain.recipes.vos.encoders import pretrained_variables
from jaxtrain.recipes.vos.evaluate import Evaluator
from jaxtrain.recipes.vos.model import IDENTITY_PARAMETERS, OPTIONAL_TENSORS, Segmenter
from jaxtrain.recipes.vos.objective import PREDICTED_LABELS, TRUE_LABELS, clip_loss
from jaxtrain.recipes.vos.pictures import training_clip
from jaxtrain.recipes.vos.predict import predict
from jaxtrain.recipes.vos.wiring import wired


def make_task(config: ConfigDict) -> Task:
    check_config(config)
    model = Segmenter.from_config(config)
    switch_step = int(config.steps * config.train.seq_start_ratio)

    def init(key: Array) -> Variables:
        variables = model.random_variables(key)
        return wired(variables) if config.model.wired else variables

    def pretrained(shapes: Variables) -> Variables:
        source = config.model.pretrained
        return pretrained_variables(shapes, model.encoder, source) if source else {}

    loss = partial(clip_loss, model, config)
    return Task(
        init=init,
        pretrained=pretrained,
        optional_tensors=OPTIONAL_TENSORS,
        objectives={"segment": make_objective(config, loss, paused={PREDICTED_LABELS: IDENTITY_PARAMETERS})},
        phase=lambda step: TRUE_LABELS if step < switch_step else PREDICTED_LABELS,
        source=lambda: ClipSource(training_sets(config.data), config.data, model.max_objects),
        evaluator=lambda: Evaluator(config),
        metric="J&F",
        pictures=partial(training_clip, config),
        predict=partial(predict, config),
        score=lambda folder: Evaluator(config).score_files(folder),
        pack=partial(pack, config.data),
        memory_settings=("data.crop", "data.clip_length", "test.max_size", "test.memory_frames"),
    )
