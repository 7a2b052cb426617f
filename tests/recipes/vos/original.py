"""The networks that the reference values were computed with."""

from functools import cache

import numpy as np

from jaxtrain.config.loading import load_config
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.recipes.vos.task import make_task
from jaxtrain.weights.torch_layout import from_torch
from tests.support import noise, reference

# The first that matches applies.
GAINS = {
    **{"encoder.features": 1.22, ".conv3.": 0.5, "encoder.layers": 0.7, "encoder.": 1.4, "encoder_projector": 2.0},
    **{"linear_QK": 0.9, "linear_QV": 1.1, "linear_Q": 1.6, "linear_K": 2.0, "adapter": 0.2, "dw_conv": 3.0},
    "conv_out": 3.0,
}


def synthetic_tensor(name, shape):
    z = noise(name, shape)
    if name.endswith("running_var"):
        return np.exp(0.2 * z)
    if len(shape) == 1:
        return name.endswith("weight") + 0.1 * z
    if not name.endswith("weight"):
        return z
    if name.startswith("patch_wise_id_bank"):
        return 2 * (z[:, :, :1, :1] + 2 * z) / (shape[2] * shape[3])
    if z[0].size > 27:
        z = z - z.mean(axis=tuple(range(1, z.ndim)), keepdims=True)
    return z / np.sqrt(z[0].size) * next((gain for key, gain in GAINS.items() if key in name), 1.0)


def original_config(model, overrides=None):
    settings = {"precision": "fp32", "model.dropout.path": 0.0, "model.dropout.channel": 0.0}
    return load_config(f"vos:{model}", settings | (overrides or {}))


@cache
def original_variables(model):
    shapes = reference(f"vos/shapes/{model}.json")
    tensors = {name: synthetic_tensor(name, shape) for name, shape in shapes.items()}
    return from_torch(variable_shapes(make_task(original_config(model))), tensors, model)
