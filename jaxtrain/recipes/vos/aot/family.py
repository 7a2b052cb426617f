"""AOT and DeAOT as a model family."""

from functools import partial

from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import FirstWeightsKey
from jaxtrain.recipes.vos.aot.checks import check_config
from jaxtrain.recipes.vos.aot.deploy import programs
from jaxtrain.recipes.vos.aot.matching import MatchingSegmenter
from jaxtrain.recipes.vos.aot.model import IDENTITY_PARAMETERS, OPTIONAL_TENSORS, Segmenter
from jaxtrain.recipes.vos.aot.objective import Phase, TrainingSettings, clip_loss
from jaxtrain.recipes.vos.aot.tracking import TrackingSettings, start_video
from jaxtrain.recipes.vos.aot.wiring import add_label_path
from jaxtrain.recipes.vos.family import Family
from jaxtrain.trees import Variables
from jaxtrain.weights.backbones import pretrained_backbone


def make_family(config: ConfigDict) -> Family:
    check_config(config)
    model = (MatchingSegmenter if config.model.matching else Segmenter).from_config(config)
    training, tracking = TrainingSettings.from_config(config), settings_from(TrackingSettings, config.test)

    def init(key: Array) -> Variables:
        variables = model.random_variables(key)
        return add_label_path(variables) if config.model.wired else variables

    def pretrained(shapes: Variables) -> Variables:
        return pretrained_backbone(model.encoder.weights, "encoder", config.model.pretrained, shapes)

    # As in the original, the identity embedding stops learning once the memory holds predicted labels.
    paused: dict = {Phase(True, auxiliary_loss): IDENTITY_PARAMETERS for auxiliary_loss in (False, True)}
    return Family(
        init=init,
        objectives={"segment": make_objective(config, partial(clip_loss, model, training), paused=paused)},
        start_video=partial(start_video, model, tracking),
        phase=training.phase_at,
        ramps=training.ramps,
        pretrained=pretrained,
        programs=partial(programs, model, tracking, tuple(config.export.size)),
        optional_tensors=OPTIONAL_TENSORS,
        may_change_on_resume=(FirstWeightsKey("model.pretrained"), "model.rematerialise", "model.fused_attention"),
        memory_settings=("model.rematerialise", "data.crop", "data.clip_length", "test.max_size", "test.memory_frames"),
    )
