"""Videos from anywhere, with the recipe's own sampling, augmentation and evaluation. Here they are computed.

jaxtrain --config=vos --config.data.videos=own_videos.py:videos
"""

import numpy as np
from ml_collections import ConfigDict

import jaxtrain


def rolling_disc(seed: int) -> jaxtrain.Video:
    rng = np.random.default_rng(seed)
    time, y, x = np.ogrid[:8, :96, :128]
    masks = np.hypot(y - rng.uniform(30, 66), x - 30 - rng.uniform(2, 9) * time) < 20
    background, colour = rng.integers(0, 256, (2, 3), np.uint8)
    return jaxtrain.make_video(f"disc{seed}", np.where(masks[..., None], colour, background), masks)


def videos(data: ConfigDict, split: str) -> list[jaxtrain.Video]:
    return [rolling_disc(seed) for seed in (range(2, 30) if split == "train" else range(2))]
