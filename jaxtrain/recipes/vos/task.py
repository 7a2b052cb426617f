"""The recipe as the engine sees it."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.optimizer import make_objective
from jaxtrain.engine.precision import compute_dtype
from jaxtrain.engine.task import Task, Variables
from jaxtrain.recipes.vos import datasets, pictures
from jaxtrain.recipes.vos.checks import check_config
from jaxtrain.recipes.vos.data import ClipSource
from jaxtrain.recipes.vos.encoders import pretrained_variables
from jaxtrain.recipes.vos.evaluate import Evaluator, score_files
from jaxtrain.recipes.vos.model import IDENTITY_PARAMETERS, STRIDE, UNUSED_TENSOR, Segmenter
from jaxtrain.recipes.vos.objective import PREDICTED_LABELS, TRUE_LABELS, clip_loss
from jaxtrain.recipes.vos.predict import predict
from jaxtrain.recipes.vos.tracker import Tracker


def make_model(config: ConfigDict) -> Segmenter:
    fields = {key: value for key, value in config.model.items() if key != "pretrained"}
    return Segmenter(**fields, dtype=compute_dtype(config.precision))


def make_task(config: ConfigDict) -> Task:
    check_config(config)
    model, data = make_model(config), config.data
    switch_step = int(config.steps * config.train.seq_start_ratio)

    def init(key: Array) -> Variables:
        side = 2 * STRIDE + model.aligned
        return dict(model.init(key, jnp.zeros((1, side, side, 3)), jnp.zeros((1, side, side), jnp.uint8)))

    def pretrained(shapes: Variables) -> Variables:
        source = config.model.pretrained
        return pretrained_variables(shapes, model.encoder, source) if source else {}

    def tracker(variables: Variables) -> Tracker:
        return Tracker(model, variables, config.test)

    loss = partial(clip_loss, model, config)
    return Task(
        init=init,
        pretrained=pretrained,
        optional_tensors=[UNUSED_TENSOR],
        objectives={"segment": make_objective(config, loss, paused={PREDICTED_LABELS: IDENTITY_PARAMETERS})},
        phase=lambda step: TRUE_LABELS if step < switch_step else PREDICTED_LABELS,
        source=lambda: ClipSource(datasets.training_videos(data), data, model.max_objects),
        evaluator=lambda: Evaluator(datasets.held_out_videos(data), tracker),
        metric="J&F",
        pictures=lambda variables, batch: pictures.training_clip(partial(tracker, variables), batch),
        predict=lambda variables, request: predict(partial(tracker, variables), data, request),
        score=lambda folder: score_files(datasets.held_out_videos(data, need_frames=False), folder),
    )
