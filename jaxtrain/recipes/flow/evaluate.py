"""Scores each pairing of blurry and sharp frames on held-out pairs. The baseline is zero flow."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel.spread import spread
from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import UsageError
from jaxtrain.recipes.flow import pictures
from jaxtrain.recipes.flow.data import HeldOutPair, Sample, list_held_out_pairs, read_flow_for_frames
from jaxtrain.recipes.flow.metrics import score_flows
from jaxtrain.recipes.flow.model import ModelSettings, estimate_sample_flows, is_student
from jaxtrain.trees import Variables

_Flows = dict[str, np.ndarray]  # Flow (H, W, 2) by pairing.


def main_metric(config: ConfigDict) -> str:
    """Returns the score that ranks checkpoints. The student's must work without ground-truth flow."""
    return "psnr_bb" if is_student(config) else "epe_ss"


class Evaluator:
    """Scores a model, or a folder of `.flo` files, on the held-out pairs."""

    def __init__(self, config: ConfigDict):
        self._pairs = list_held_out_pairs(config)
        self._estimate_flows = jax.jit(partial(estimate_sample_flows, ModelSettings.from_config(config)))
        self._baseline_metric = "psnr_zero" if is_student(config) else "epe_zero"
        self._pairs[0].read()  # Unreadable data should fail now, not after training.

    def __call__(self, variables: Variables) -> Evaluation:
        return self._evaluate(
            lambda variables, pair, sample: jax.device_get(self._estimate_flows(variables, sample)), variables
        )

    def score_folder(self, folder: Path) -> Evaluation:
        def read_prediction(_: Variables, pair: HeldOutPair, sample: Sample) -> _Flows:
            path = folder / f"{pair.name}.flo"
            flow = read_flow_for_frames(path, sample["sharp"])
            if np.isnan(flow).any():
                raise UsageError(f"{path} has unknown flow. A prediction must cover every pixel.")
            pairing = "bb" if "blurry" in sample else "ss"
            return {pairing: flow}

        return self._evaluate(read_prediction, {})

    def _evaluate(
        self, get_flows: Callable[[Variables, HeldOutPair, Sample], _Flows], variables: Variables
    ) -> Evaluation:
        picture_rows: list[list[np.ndarray]] = []

        def score_pair(variables: Variables, pair: HeldOutPair) -> dict[str, float]:
            sample = pair.read()
            flows = get_flows(variables, pair, sample)
            zero_flow = np.zeros_like(next(iter(flows.values())))
            if len(picture_rows) < pictures.MAX_ROWS:
                picture_rows.append(pictures.draw_row(sample, flows))
            return score_flows(sample, flows | {"zero": zero_flow})

        pair_scores = spread(score_pair, variables, self._pairs)
        means = mean_scores(pair_scores)
        cases = [{"pair": pair.name, **scores} for pair, scores in zip(self._pairs, pair_scores, strict=True)]
        return Evaluation(
            means,
            means.get(self._baseline_metric),
            baseline_method="predicting no motion",
            pictures=pictures.draw_sheets(picture_rows),
            cases=cases,
        )
