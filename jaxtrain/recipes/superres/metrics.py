"""MAE, NMSE, PSNR and SSIM, of patches or of whole scans."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.engine.means import mean_scores
from jaxtrain.nn.image_quality import psnr, ssim

HIGHER_IS_BETTER = {"psnr": True, "ssim": True, "mae": False, "nmse": False, "loss": False}
Measurements = dict[str, float]  # One patch's or scan's scores, with the `mse` and `power` that NMSE is made from.


def measure(output: np.ndarray, target: np.ndarray) -> Measurements:
    """Compares one patch or scan (S, H, W, C) with its target. SSIM is the mean over the slices."""
    per_slice = [_measure_slice(*slices) for slices in zip(output, target, strict=True)]
    mae, mse, power, similarity = np.mean(per_slice, axis=0).tolist()
    return {"psnr": float(psnr(mse)), "ssim": similarity, "mae": mae, "mse": mse, "power": power}


def _measure_slice(output: np.ndarray, target: np.ndarray) -> tuple[float, ...]:
    """Returns the MAE, the MSE, the target's mean square and the SSIM of one slice (H, W, C), in float64."""
    output = output.astype(float)
    target = target.astype(float)
    error = output - target
    return np.abs(error).mean(), np.square(error).mean(), np.square(target).mean(), ssim(output, target)


def average(measurements: Sequence[Measurements]) -> dict[str, float]:
    """Returns the mean scores. NMSE is a ratio of means, because it is undefined for a black patch."""
    means = mean_scores(measurements)
    mse = means.pop("mse")
    power = means.pop("power")
    return means | {"nmse": mse / power if power else np.nan}
