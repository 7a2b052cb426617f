"""The recipe as the engine sees it."""

from functools import partial

from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Task, Variables
from jaxtrain.recipes.vos.aot.deploy import programs
from jaxtrain.recipes.vos.aot.encoders import pretrained_variables
from jaxtrain.recipes.vos.aot.model import IDENTITY_PARAMETERS, OPTIONAL_TENSORS, Segmenter
from jaxtrain.recipes.vos.aot.objective import Phase, clip_loss
from jaxtrain.recipes.vos.aot.wiring import wired
from jaxtrain.recipes.vos.checks import check_config
from jaxtrain.recipes.vos.data.catalogue import pack
from jaxtrain.recipes.vos.data.datasets import training_sets
from jaxtrain.recipes.vos.data.source import ClipSource
from jaxtrain.recipes.vos.evaluate import Evaluator
from jaxtrain.recipes.vos.pictures import training_clip
from jaxtrain.recipes.vos.predict import predict

_HARMLESS = ("data.test_set", "data.*.all_frames", "data.masks.threshold", "data.generated.test", "*.fused_attention")


def make_task(config: ConfigDict) -> Task:
    check_config(config)
    model = Segmenter.from_config(config)

    def init(key: Array) -> Variables:
        variables = model.random_variables(key)
        return wired(variables) if config.model.wired else variables

    def pretrained(shapes: Variables) -> Variables:
        source = config.model.pretrained
        return pretrained_variables(shapes, model.encoder, source) if source else {}

    loss = partial(clip_loss, model, config)
    paused: dict = {Phase(True, auxiliary_loss): IDENTITY_PARAMETERS for auxiliary_loss in (False, True)}
    return Task(
        init=init,
        pretrained=pretrained,
        optional_tensors=OPTIONAL_TENSORS,
        objectives={"segment": make_objective(config, loss, paused=paused)},
        phase=partial(Phase.at, config),
        source=lambda: ClipSource(training_sets(config.data), config.data, model.max_objects),
        evaluator=lambda: Evaluator(config),
        metric="J&F",
        pictures=partial(training_clip, config),
        predict=partial(predict, config),
        programs=partial(programs, config),
        score=lambda folder: Evaluator(config).score_files(folder),
        pack=partial(pack, config.data),
        may_change_on_resume=_HARMLESS,
        memory_settings=("model.rematerialise", "data.crop", "data.clip_length", "test.max_size", "test.memory_frames"),
    )
