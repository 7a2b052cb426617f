"""Configs: loading, presets, defaults, checks and migrations. Nothing here imports JAX.

Config files, including users' copies of the shipped ones, import the names below.
"""

from jaxtrain.config.loading import choose_presets, flatten

__all__ = ["choose_presets", "flatten"]
