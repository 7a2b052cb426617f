"""PSNR and SSIM of a restored frame and of its blurry input."""

import numpy as np

from jaxtrain.data.motion.clips import Clip
from jaxtrain.nn.image_quality import psnr, ssim


def score_frame(output: np.ndarray, pair: Clip) -> dict[str, float]:
    """Scores the output and the blurry frame against the sharp frame. All three are uint8 (H, W, 3)."""
    restored = output / np.float32(255)
    blurry = pair.blurry / np.float32(255)
    sharp = pair.sharp / np.float32(255)
    mse = ((restored - sharp) ** 2).mean()
    input_mse = ((blurry - sharp) ** 2).mean()
    return {
        "psnr": float(psnr(mse)),
        "ssim": float(ssim(restored, sharp)),
        "mse": float(4 * mse),  # The factor makes it comparable with training, where images are in [-1, 1].
        "input_psnr": float(psnr(input_mse)),
        "input_ssim": float(ssim(blurry, sharp)),
    }
