"""An initialisation from which DeAOT propagates labels before it has been trained (`model.wired`).

From random weights, each of the ten identities has to learn its own path from the identity bank to its logit, and a
clip shows only two or three of them. That takes thousands of steps, in which the network learns to find salient
objects instead of the given ones. Here an identity matrix is added to every layer on that path, so that channel c is
passed on as channel c from the start.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.recipes.vos.aot.blocks import WINDOW
from jaxtrain.trees import Variables, named_leaves, with_leaves

_BLOCK = "params.LSTT.layers.0"
_DECODER = "params.decoder"
_DAMPING = 0.15  # At full strength, the random weights of the skip connections and the output would drown the labels.
_QUERY_GAIN = 2.0  # This makes the attention sharp enough to follow the encoder's features from the start.
_COST_PER_CELL = 0.5  # The short-term attention's score falls by this for each cell of distance.


def _add_identity(kernel: Array, channels: int, gain: float, first_input: int, first_output: int) -> Array:
    """Adds `gain` times an identity matrix of size `channels` to the central tap of a kernel (..., in, out)."""
    centre = [side // 2 for side in kernel.shape[:-2]]
    diagonal = np.arange(channels)
    return kernel.at[(*centre, first_input + diagonal, first_output + diagonal)].add(gain)


def add_label_path(variables: Variables) -> Variables:
    """Returns a DeAOT's random variables, with an identity path from the labels to the logits added."""
    leaves = named_leaves(variables)
    identity_bank = "params.patch_wise_id_bank.kernel"
    patch_size, _, channels, width = leaves[identity_bank].shape
    leaves[identity_bank] += jnp.eye(channels, width) / patch_size**2

    for layer in ("adapter_16x", "adapter_8x", "adapter_4x", "conv_out"):
        leaves[f"{_DECODER}.{layer}.kernel"] *= _DAMPING

    def connect(layer: str, gain: float, first_input: int = 0, first_output: int = 0) -> None:
        name = f"{layer}.kernel"
        leaves[name] = _add_identity(leaves[name], channels, gain, first_input, first_output)

    # The identity stream is the second half of the attention's values and of the block's output.
    connect(f"{_BLOCK}.linear_ID_V", gain=0.25)
    for attention in ("long_term_attn", "short_term_attn"):
        depthwise = f"{_BLOCK}.{attention}.dw_conv.conv.kernel"
        leaves[depthwise] = leaves[depthwise].at[2, 2].add(1)
        connect(f"{_BLOCK}.{attention}.projection", gain=1.0, first_input=2 * width, first_output=width)
    connect(f"{_DECODER}.conv_in.conv", gain=0.5, first_input=width)
    for layer in ("conv_16x.conv", "conv_8x.conv", "conv_4x.conv", "conv_out"):
        connect(f"{_DECODER}.{layer}", gain=1.5)

    query_and_value = f"{_BLOCK}.linear_QV.kernel"
    leaves[query_and_value] = leaves[query_and_value].at[:, : width // 2].multiply(_QUERY_GAIN)
    position_bias = f"{_BLOCK}.short_term_attn.relative_emb_k.bias"
    offsets = np.arange(WINDOW) - WINDOW // 2
    leaves[position_bias] = leaves[position_bias] - _COST_PER_CELL * np.hypot(offsets[:, None], offsets).ravel()
    return with_leaves(variables, leaves)
