"""Validation of the config keys of AOT and DeAOT."""

from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.validation import require_bounds, require_ranges
from jaxtrain.engine.step.precision import check_fused_attention
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.nn.backbones.registry import find_backbone
from jaxtrain.recipes.vos.aot.model import STRIDE

_BOUNDS = {
    "model.blocks": (1, inf),
    "model.width": (16, inf),
    "model.heads": (1, inf),
    "model.max_objects": (1, 100),
    **{f"model.dropout.{name}": (0, 0.99) for name in ("path", "channel", "input", "identity", "long", "short")},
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
    "data.repeats": (1, inf),
    "data.merge": (0, 1),
    "data.merge_clips": (1, inf),
    "data.merge_same_video": (0, 1),
    "data.drift": (0, 1),
    "data.zoom": (1, 10),
    "data.youtube.max_gap": (1, inf),
    "test.scales": (0.01, 100),
    "test.min_size": (0, 4096),
    "test.max_size": (0, inf),
    "test.max_zoom": (1, 16),
    "test.memory_gap": (1, inf),
    "test.memory_frames": (-1, inf),
    "test.short_term_skip": (1, inf),
}


def check_config(config: ConfigDict) -> None:
    """Raises `UsageError` if a key is out of bounds or conflicts with another."""
    model = config.model
    encoder = find_backbone("model.encoder", model.encoder, config).dense_module(STRIDE)
    require_choice("data.augmentation", config.data.augmentation, ("v1", "v2"))
    require_bounds(config, _BOUNDS)
    if model.block and (model.wired or model.fused_attention):
        raise UsageError("model.block needs model.wired=false and model.fused_attention=false.")
    if model.wired and (model.family != "deaot" or model.max_objects >= model.width // 2):
        raise UsageError("model.wired needs model.family=deaot, with model.width over twice model.max_objects.")
    if model.fused_attention and model.family != "aot":
        raise UsageError("model.fused_attention needs model.family=aot or sam2. DeAOT's values are too wide for it.")
    check_fused_attention(config)
    if getattr(encoder, "multiple", 1) > 1 and model.aligned:
        raise UsageError(f"model.encoder={model.encoder} needs model.aligned=false.")
    if model.matching and (model.aligned or model.wired):
        raise UsageError("model.matching needs model.aligned=false and model.wired=false.")
    require_ranges(config, {"data.scale": (0.01, 100)})
    if model.width % 16 or model.width % model.heads:
        raise UsageError(f"model.width={model.width} must be a multiple of 16 and of model.heads={model.heads}.")
    crop = config.data.crop
    excess = (crop - int(model.aligned)) % STRIDE  # With aligned corners, a side is a multiple of the stride plus 1.
    if excess:
        lower = crop - excess
        raise UsageError(f"data.crop={crop} does not fit this model's grid. Use {lower} or {lower + STRIDE}.")
