"""PSNR and SSIM of one 8-bit frame, beside its input's."""

import numpy as np

from jaxtrain.data.motion.clips import Clip
from jaxtrain.nn.image_quality import psnr, ssim


def measured(output: np.ndarray, pair: Clip) -> dict[str, float]:
    ours, given, truth = (pixels / np.float32(255) for pixels in (output, *pair))
    error = ((ours - truth) ** 2).mean()
    scores = {"psnr": psnr(error), "ssim": ssim(ours, truth), "mse": 4 * error}  # Training's range is 2.
    scores |= {"input_psnr": psnr(((given - truth) ** 2).mean()), "input_ssim": ssim(given, truth)}
    return {name: float(x) for name, x in scores.items()}
