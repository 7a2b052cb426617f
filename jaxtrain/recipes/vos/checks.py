"""The settings that this recipe refuses."""

from math import inf

from ml_collections import ConfigDict

from jaxtrain.config import require_bounds
from jaxtrain.data import scenes
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.vos.encoders import ENCODERS
from jaxtrain.recipes.vos.model import STRIDE

_BOUNDS = {
    "model.blocks": (1, inf),
    "model.width": (16, inf),
    "model.heads": (1, inf),
    "model.max_objects": (1, 100),
    "model.drop_path": (0, 0.99),
    "model.channel_drop": (0, 0.99),
    "train.memory_gap": (1, inf),
    "train.seq_start_ratio": (0, 1),
    "loss.aux_weight": (0, inf),
    "loss.aux_ratio": (0, inf),
    "loss.hard_pixels": (0, 1),
    "loss.hard_ramp": (0, inf),
    "data.crop": (STRIDE, inf),
    "data.clip_length": (2, inf),
    "data.max_gap": (1, inf),
    "data.short_edge": (STRIDE, inf),
    "data.scale": (0.01, 100),
    "data.repeats": (1, inf),
    "data.merge": (0, 1),
    "data.cached_frames": (0, inf),
    "data.scenes.size": (2 * STRIDE, 4096),
    "data.scenes.objects": (1, scenes.MAX_OBJECTS),
    "data.scenes.frames": (3, inf),
    "data.scenes.held_out": (1, inf),
    "test.scales": (0.01, 100),
    "test.max_size": (0, inf),
    "test.memory_gap": (1, inf),
    "test.memory_frames": (0, inf),
    "test.short_term_skip": (1, inf),
}


def check_config(config: ConfigDict) -> None:
    model, crop = config.model, config.data.crop
    require_choice("model.family", model.family, ("aot", "deaot"))
    require_choice("model.encoder", model.encoder, ENCODERS)
    require_choice("data.augmentation", config.data.augmentation, ("v1", "v2"))
    require_bounds(config, _BOUNDS)
    for key in ("data.scale", "data.scenes.size", "data.scenes.objects"):
        if len(config[key]) != 2 or (key != "data.scenes.size" and config[key][0] > config[key][1]):
            raise UsageError(f"{key} must be two numbers, the bounds of a range in ascending order, not {config[key]}.")
    if model.width % 16 or model.width % model.heads:
        raise UsageError(f"model.width={model.width} must be a multiple of 16 and of model.heads={model.heads}.")
    if (crop - model.aligned) % STRIDE:
        lower = (crop - model.aligned) // STRIDE * STRIDE + model.aligned
        raise UsageError(f"data.crop={crop} does not fit this model's grid. Use {lower} or {lower + STRIDE}.")
