"""How far a warp is from the stable video's framing. Jitter is in `tracking`."""

import numpy as np

from jaxtrain.recipes.stabilise import spline


def match_errors(offsets: np.ndarray, matches: np.ndarray, size: tuple[int, ...]) -> dict[str, float]:
    """In pixels: from where each stable point is taken to where it should be."""
    shaky, stable = np.hsplit(matches, 2)
    taken = {"match_error": spline.mapped_on_host(offsets, stable), "input_match_error": stable}
    misses = {name: spline.in_pixels(x, size) - spline.in_pixels(shaky, size) for name, x in taken.items()}
    return {name: np.linalg.norm(x, axis=1).mean() if len(x) else np.nan for name, x in misses.items()}
