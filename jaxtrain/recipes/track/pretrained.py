"""Loading an ImageNet backbone, and the checkpoints of CenterTrack and its forks."""

import re

import numpy as np

from jaxtrain.errors import UsageError
from jaxtrain.nn.backbones.registry import WeightsLayout, find_backbone
from jaxtrain.recipes.track.heads import HEAD_CHANNELS, SECONDARY_HEADS
from jaxtrain.recipes.track.model import ModelSettings
from jaxtrain.trees import Tensors, Variables
from jaxtrain.weights.backbones import pretrained_backbone

# The tensors that fine-tuning may initialise anew: heads, the stems of the previous frame, and the variants' layers.
REPLACEABLE_TENSORS = (*(f"{head}.*" for head in HEAD_CHANNELS), "base.pre_*", "pair.pr*", "time_att.*", "padnet.*")
# A classifier has no stems for the previous frame, and may lack two projections that never affect the output.
_DLA_WEIGHTS = WeightsLayout(unused=("*",), optional=("pre_*", "level[34].project.*"))
_RADAR_CHANNELS = 3
_DLA_ADVICE = (
    "For another kind of network, name it in model.backbone, as the preset track:resnet18 does. DLA's authors publish "
    "its ImageNet weights at https://github.com/ucbdrive/dla."
)


def load_pretrained_backbone(backbone: str, source: str, shapes: Variables) -> Variables:
    """Returns the backbone's variables from the weights of an ImageNet classifier."""
    if backbone:
        return pretrained_backbone(find_backbone("model.backbone", backbone).weights, "base", source, shapes)
    try:
        return pretrained_backbone(_DLA_WEIGHTS, "base", source, shapes)
    except UsageError as error:
        raise UsageError(f"{error} {_DLA_ADVICE}") from error


def adapt_original_tensors(settings: ModelSettings, tensors: Tensors) -> Tensors:
    """Fits the tensors of an original checkpoint to this network.

    It drops the ImageNet classifier that those files keep, and renames the prefixes of the task-weighting fork. With
    `model.radar.widen`, secondary heads that were trained without radar get zero weights for its channels.
    """
    adapted = {}
    for original_name, tensor in tensors.items():
        name = re.sub(r"^backbone\.", "base.", original_name.removeprefix("neck."))
        if not name.startswith("base.fc."):
            adapted[name] = tensor
    if settings.radar.widen:
        for head in SECONDARY_HEADS:
            name = f"{head}.0.weight"
            if name in adapted and adapted[name].shape[1] == settings.feature_width:
                adapted[name] = np.pad(adapted[name], ((0, 0), (0, _RADAR_CHANNELS), (0, 0), (0, 0)))
    return adapted
