"""Choosing objects to track among a model's proposals. Those that move, or touch a chosen one, teach the most."""

from collections.abc import Sequence

import cv2
import numpy as np

from jaxtrain.recipes.vos.family import Proposal

_FLOW_SIDE = 256
_MAX_OVERLAP = 0.15  # The share of a proposal that may lie on objects that are already chosen.
_TOUCHING_BONUS = 1.5
_RING_WIDTH = 5  # In the pixels of a proposal.
_FULL_MOTION = 2.0  # In pixels at `_FLOW_SIDE`.


def own_motion(frame: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns each pixel's motion (256, 256) between two RGB frames, apart from the camera's."""
    first, second = (
        cv2.cvtColor(cv2.resize(x, (_FLOW_SIDE,) * 2, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2GRAY)
        for x in (frame, other)
    )
    zeros = np.zeros((_FLOW_SIDE, _FLOW_SIDE, 2), np.float32)
    flow = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_MEDIUM).calc(first, second, zeros)
    starts = np.indices(first.shape, np.float32)[::-1].transpose(1, 2, 0)
    ends = starts + flow
    camera, _ = cv2.estimateAffine2D(starts[::8, ::8].reshape(-1, 2), ends[::8, ::8].reshape(-1, 2), method=cv2.LMEDS)
    return np.linalg.norm(ends - cv2.transform(starts, camera), axis=-1)


def _grown(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)


def choose_objects(
    proposals: Sequence[Proposal], motion: np.ndarray, occupied: np.ndarray, count: int, area: tuple[float, float]
) -> list[np.ndarray]:
    """Returns up to `count` disjoint boolean masks (H, W) outside the `occupied` pixels (H, W)."""
    candidates = [proposal for proposal in proposals if area[0] <= (proposal.logits > 0).mean() <= area[1]]
    if not candidates:
        return []
    masks = np.array([proposal.logits > 0 for proposal in candidates])
    areas = masks.sum((1, 2))
    small_size = masks.shape[:0:-1]
    moving = np.minimum(cv2.resize(motion, small_size) / _FULL_MOTION, 1)
    # Ground, walls and sky run along the frame's edge, and objects mostly do not.
    edge_lengths = masks[:, [0, -1]].sum((1, 2)) + masks[:, :, [0, -1]].sum((1, 2))
    # A whole object moves against its surroundings, and a part of one moves with them.
    rings = np.array([_grown(mask, _RING_WIDTH) & ~mask for mask in masks])
    contrast = (masks * moving).sum((1, 2)) / areas - (rings * moving).sum((1, 2)) / rings.sum((1, 2)).clip(1)
    # A region that stands still must make up for it with a clear outline, which grass and water lack.
    stability = np.array([proposal.stability for proposal in candidates])
    appeal = np.array([proposal.quality for proposal in candidates]) * areas**0.45
    appeal *= (stability**4 + 8 * contrast.clip(0)) / (1 + edge_lengths / np.sqrt(areas)) ** 2

    chosen: list[np.ndarray] = []
    while len(chosen) < count:
        taken = cv2.resize(occupied.astype(np.float32), small_size, interpolation=cv2.INTER_AREA) > 0.5
        touches = (masks & _grown(taken, 1)).any((1, 2))
        is_free = (masks & taken).sum((1, 2)) <= _MAX_OVERLAP * areas
        scores = appeal * is_free * np.where(touches, _TOUCHING_BONUS, 1)
        if not scores.any():
            break
        best = int(scores.argmax())
        appeal[best] = 0
        mask = (cv2.resize(candidates[best].logits, occupied.shape[::-1]) > 0) & ~occupied
        if mask.any():
            chosen.append(mask)
            occupied = occupied | mask
    return chosen
