"""The config's `label` section."""

from dataclasses import dataclass
from math import inf
from typing import Self

from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.config.validation import require_bounds, require_ranges
from jaxtrain.recipes.vos.family import MAX_OBJECTS

_BOUNDS = {
    "label.every": (1, inf),
    "label.objects": (1, MAX_OBJECTS),
    "label.extra_objects": (0, MAX_OBJECTS),
    "label.confidence": (0, 1),
    "label.max_doubt": (0, 1),
}


@dataclass(frozen=True)
class LabelSettings:
    every: int
    objects: int
    extra_objects: int
    area: tuple[float, float]
    confidence: float
    max_doubt: float

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        require_bounds(config, _BOUNDS)
        require_ranges(config, {"label.area": (0, 1)})
        return settings_from(cls, config.label)
