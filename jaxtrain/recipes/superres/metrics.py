"""MAE, NMSE, PSNR and SSIM, of patches or of whole scans."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxtrain.engine.means import mean_scores
from jaxtrain.nn.image_quality import psnr, ssim

HIGHER_IS_BETTER = {"psnr": True, "ssim": True, "mae": False, "nmse": False, "loss": False}


def measured(output: np.ndarray, target: np.ndarray) -> dict[str, float]:
    """Of one patch or scan (S, H, W, C). SSIM is the mean over the slices."""

    def of_slice(ours: np.ndarray, truth: np.ndarray) -> tuple[float, ...]:
        return np.abs(ours - truth).mean(), np.square(ours - truth).mean(), np.square(truth).mean(), ssim(ours, truth)

    slices = [of_slice(ours.astype(float), truth.astype(float)) for ours, truth in zip(output, target, strict=True)]
    mae, mse, power, similarity = np.mean(slices, axis=0).tolist()
    return {"psnr": float(psnr(mse)), "ssim": similarity, "mae": mae, "mse": mse, "power": power}


def averaged(measures: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """NMSE is pooled, because an empty patch has none of its own."""
    means = mean_scores(measures)
    mse, power = means.pop("mse"), means.pop("power")
    return means | {"nmse": mse / power if power else np.nan}
