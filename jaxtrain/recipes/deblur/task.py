"""The recipe as the engine sees it."""

from functools import partial
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten
from jaxtrain.config.validation import require_bounds, require_size_setting
from jaxtrain.data.motion.settings import check_blur
from jaxtrain.engine.build import frozen_network
from jaxtrain.engine.generated_data import generated_by_default
from jaxtrain.engine.optim.optimizer import make_objective
from jaxtrain.engine.task import Task
from jaxtrain.errors import require_choice
from jaxtrain.nn.liteflownet import check_shape
from jaxtrain.recipes.deblur import losses, model, pictures
from jaxtrain.recipes.deblur.data import Recurrent
from jaxtrain.recipes.deblur.evaluate import Evaluator
from jaxtrain.recipes.deblur.predict import Restorer, predict, programs

_SHARED_DATA_KEYS = ("suffix", "stills", "val_share", "split_version", "max_side", "cached_gb")
_BOUNDS = {
    **dict.fromkeys(("model.deep_width", "data.clip_length", "test.clips", "test.frames"), (1, inf)),
    **dict.fromkeys(("model.blocks", "flow.steps"), (0, inf)),
    "model.width": (2, inf),
}


@generated_by_default
def make_task(config: ConfigDict) -> Task:
    check_blur(config)
    check_shape(config, "flow.model")
    require_size_setting(config, "test.size")
    require_bounds(config, _BOUNDS)
    require_choice("loss.name", config.loss.name, losses.LOSSES)
    restorer, length = Restorer(config), {"steps": config.flow.steps} if config.flow.steps else {}
    inner = flatten(config.flow.model, "model.") | length | {"eval_every": -1, "picture_every": -1}
    inner |= {f"data.{key}": config.data[key] for key in _SHARED_DATA_KEYS}
    return Task(
        init=partial(model.random_variables, config),
        frozen={"flow": frozen_network(config, "flow", inner)},
        adapt_tensors=model.adapt_tensors,
        weights_depend_on=("model.differences", "model.aligned", "flow.model.normalised"),
        objectives={"deblur": make_objective(config, partial(losses.frame_loss, config))},
        carry=losses.carry_shapes(config),
        source=partial(Recurrent, config.data),
        evaluator=partial(Evaluator, config, restorer),
        metric="psnr",
        pictures=partial(pictures.of_batch, restorer),
        predict=partial(predict, config, restorer),
        programs=partial(programs, config),
        score=lambda folder: Evaluator(config, restorer).score_folder(folder),
        may_change_on_resume=("data.cached_gb",),
        memory_settings=("data.crop", "model.width", "test.size"),
    )
