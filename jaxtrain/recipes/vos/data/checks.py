"""Validation of the `data` keys that all model families share."""

from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.validation import require_bounds, require_ranges, require_size_setting
from jaxtrain.data import scenes
from jaxtrain.data.masks import WHITE_RULES
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.vos.data.layouts.detection import SET_FOLDERS

_BOUNDS = {
    "data.masks.threshold": (0, 255),
    "data.cached_frames": (0, inf),
    "data.cached_gb": (0, inf),
    "data.val_share": (0, 0.99),
    "data.generated.frames": (3, inf),
    "data.generated.test": (1, inf),
}


def check_data(config: ConfigDict) -> None:
    """Raises `UsageError` if a key is out of bounds or conflicts with another."""
    data = config.data
    require_choice("data.masks.white", data.masks.white, WHITE_RULES)
    require_choice("data.davis.resolution", data.davis.resolution, ("480p", "Full-Resolution"))
    require_choice("data.davis.year", str(data.davis.year), ("2016", "2017"))
    require_choice("data.test_set", data.test_set or "davis", ("davis", "youtube"))
    for name in data.sets:
        require_choice("data.sets", name, SET_FOLDERS)
    if "static" in data.sets and len(data.sets) > 1:
        raise UsageError(f"data.sets={data.sets} mixes static images with videos. Train on them in turn.")
    require_bounds(config, _BOUNDS)
    require_ranges(config, {"data.generated.objects": (1, scenes.MAX_OBJECTS)})
    require_size_setting(config, "data.generated.size", least=32)
