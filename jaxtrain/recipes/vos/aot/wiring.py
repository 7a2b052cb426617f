"""A starting point from which DeAOT propagates labels before it has learned anything.

From random weights, each of the ten identities has to find its own way from the identity bank to its logit, and a
clip shows only two or three of them. That takes thousands of steps, in which the network learns to find salient
objects instead of given ones. Here every layer on that way also starts by handing channel c on as channel c.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.recipes.vos.aot.blocks import WINDOW
from jaxtrain.trees import Variables, named_leaves, with_leaves

_BLOCK = "params.LSTT.layers.0."
_DAMPING = 0.15
_QUERY_GAIN = 2.0  # Attention starts out sharp enough to follow the encoder's features,
_COST_PER_CELL = 0.5  # and the short-term one prefers what is near.


def _handing_on(kernel: Array, channels: int, gain: float, first_input: int = 0, first_output: int = 0) -> Array:
    """Adds `gain` times an identity matrix to a kernel (..., in, out), at its centre."""
    centre, index = (side // 2 for side in kernel.shape[:-2]), np.arange(channels)
    return kernel.at[(*centre, first_input + index, first_output + index)].add(gain)


def wired(variables: Variables) -> Variables:
    """A DeAOT's random variables, with the way of the labels laid through them."""
    leaves = named_leaves(variables)
    side, _, channels, width = leaves["params.patch_wise_id_bank.kernel"].shape
    leaves["params.patch_wise_id_bank.kernel"] += jnp.eye(channels, width) / side**2

    for name in ("adapter_16x", "adapter_8x", "adapter_4x", "conv_out"):  # At full strength they drown the labels.
        leaves[f"params.decoder.{name}.kernel"] *= _DAMPING

    # The identity stream is the second half of the values and of the blocks' output.
    links = {
        f"{_BLOCK}linear_ID_V": (0.25, 0, 0),
        f"{_BLOCK}long_term_attn.projection": (1.0, 2 * width, width),
        f"{_BLOCK}short_term_attn.projection": (1.0, 2 * width, width),
        "params.decoder.conv_in.conv": (0.5, width, 0),
        **{
            f"params.decoder.{name}": (1.5, 0, 0)
            for name in ("conv_16x.conv", "conv_8x.conv", "conv_4x.conv", "conv_out")
        },
    }
    for layer, link in links.items():
        leaves[f"{layer}.kernel"] = _handing_on(leaves[f"{layer}.kernel"], channels, *link)
    for name in (f"{_BLOCK}{term}_term_attn.dw_conv.conv.kernel" for term in ("long", "short")):
        leaves[name] = leaves[name].at[2, 2].add(1)

    query, nearness = f"{_BLOCK}linear_QV.kernel", f"{_BLOCK}short_term_attn.relative_emb_k.bias"
    offsets = np.arange(WINDOW) - WINDOW // 2
    leaves[query] = leaves[query].at[:, : width // 2].multiply(_QUERY_GAIN)
    leaves[nearness] = leaves[nearness] - _COST_PER_CELL * np.hypot(offsets[:, None], offsets).ravel()
    return with_leaves(variables, leaves)
