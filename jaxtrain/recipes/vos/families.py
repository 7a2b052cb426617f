"""The model families that `model.family` can name."""

from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.recipes.vos.aot.family import make_family as make_aot
from jaxtrain.recipes.vos.family import Family
from jaxtrain.recipes.vos.sam2.family import make_family as make_sam2

_BUILT_IN = {"aot": make_aot, "deaot": make_aot, "sam2": make_sam2}


def load_family(config: ConfigDict) -> Family:
    """Checks the family's own settings, and builds it."""
    return load_function("model.family", config.model.family, _BUILT_IN)(config)
