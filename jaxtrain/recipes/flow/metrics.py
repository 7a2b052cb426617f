"""End-point error (EPE), and the PSNR of the previous frame warped onto the current one."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.image_quality import psnr
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.flow.data import Sample


def score_flows(sample: Sample, flows: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Returns `psnr_NAME` for each named flow (H, W, 2) and, if the sample has ground truth, `epe_NAME`."""
    scores = {}
    if "flow" in sample:
        is_known = np.isfinite(sample["flow"][..., 0])
        for name, flow in flows.items():
            scores[f"epe_{name}"] = float(np.linalg.norm(flow - sample["flow"], axis=-1)[is_known].mean())
    for name, flow in flows.items():
        warp_error = float(_warp_error(sample["sharp"], flow))
        scores[f"psnr_{name}"] = float(psnr(warp_error))
    return scores


@jax.jit
def _warp_error(sharp: Array, flow: Array) -> Array:
    """Returns the warp's mean squared error over the pixels whose flow stays inside the frame, or 1 if none does."""
    current, previous = sharp[:, None] / 255
    warped, mask = warp(previous, flow[None])
    return jnp.where(mask.any(), ((warped - current * mask) ** 2).mean() / mask.mean(), 1)
