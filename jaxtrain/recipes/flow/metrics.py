"""End-point error, and the PSNR of the previous frame when it is warped."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.image_quality import psnr
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.flow.data import Sample


@jax.jit
def _warp_error(sharp: Array, flow: Array) -> Array:
    """The mean square where the flow stays inside the frame."""
    current, previous = sharp[:, None] / 255
    warped, mask = warp(previous, flow[None])
    return jnp.where(mask.any(), ((warped - current * mask) ** 2).mean() / mask.mean(), 1)


def measured(sample: Sample, found: Mapping[str, np.ndarray]) -> dict[str, float]:
    scores = {}
    if "flow" in sample:
        known = np.isfinite(sample["flow"][..., 0])
        scores = {f"epe_{name}": np.linalg.norm(x - sample["flow"], axis=-1)[known].mean() for name, x in found.items()}
    scores |= {f"psnr_{name}": psnr(float(_warp_error(sample["sharp"], flow))) for name, flow in found.items()}
    return {name: float(value) for name, value in scores.items()}
