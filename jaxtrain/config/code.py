"""Loading the Python functions that a config names."""

import pkgutil
import re
import runpy
from collections.abc import Callable, Mapping

from jaxtrain.errors import UsageError, require_choice

# Searching for this finds every reference to code: `file.py`, `file.py:function` and `module:function`.
CODE_REFERENCE = re.compile(r"\.py(?!\w)|[\w.]:[\w.]")


def load_function(key: str, name: str, built_in: Mapping[str, Callable] = {}) -> Callable:
    """Returns the function that the setting `key` names: a `built_in` one, `module:function` or `file.py:function`."""
    if built_in and ":" not in name:
        require_choice(key, name, built_in)
        return built_in[name]
    if ":" not in name or not CODE_REFERENCE.search(name):
        raise UsageError(f"Cannot load {key}={name!r}. Give `module:function` or `file.py:function`.")
    source, _, function = name.rpartition(":")
    try:
        if source.endswith(".py"):
            return runpy.run_path(source)[function]
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, KeyError, ValueError, FileNotFoundError) as error:
        raise UsageError(f"Cannot load {key}={name!r} ({error!r}). Give `module:function`.") from error
