"""End-point error and the PSNR of the warped previous frame, for each pairing. The baseline is zero flow."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import UsageError
from jaxtrain.recipes.flow import pictures
from jaxtrain.recipes.flow.data import Case, Sample, held_out, read_sized_flow
from jaxtrain.recipes.flow.metrics import measured
from jaxtrain.recipes.flow.model import PAIRINGS, flows, is_student
from jaxtrain.trees import Variables


def deciding_metric(config: ConfigDict) -> str:
    """The student's needs no true flow."""
    return "psnr_bb" if is_student(config) else "epe_ss"


def estimates(config: ConfigDict, variables: Variables, sample: Sample) -> dict[str, Array]:
    """By pairing, and the teacher's for the hardest one."""
    batch, pairings = {name: x[None] for name, x in sample.items()}, PAIRINGS if "blurry" in sample else ("ss",)
    found = flows(config, variables, batch, pairings)
    if is_student(config):
        teachers = flows(config, variables["frozen"]["teacher"], batch, pairings[:1])
        found |= {f"teacher_{name}": flow for name, flow in teachers.items()}
    return {name: flow[0] for name, flow in found.items()}


class Evaluator:
    def __init__(self, config: ConfigDict):
        self._config, self._cases, self._estimates = config, held_out(config), jax.jit(partial(estimates, config))
        self._cases[0].read()  # A mistake shows now, and not after training.

    def __call__(self, variables: Variables) -> Evaluation:
        variables = jax.device_put(variables)
        return self._rated(lambda case, sample: jax.device_get(self._estimates(variables, sample)))

    def score_folder(self, folder: Path) -> Evaluation:
        def saved(case: Case, sample: Sample) -> dict[str, np.ndarray]:
            flow = read_sized_flow(path := folder / f"{case.name}.flo", sample["sharp"])
            if np.isnan(flow).any():
                raise UsageError(f"{path} has unknown flow. A prediction must cover every pixel.")
            return {"bb" if "blurry" in sample else "ss": flow}

        return self._rated(saved)

    def _rated(self, flows_of: Callable[[Case, Sample], dict[str, np.ndarray]]) -> Evaluation:
        own, rows = [], list[list[np.ndarray]]()
        for position, case in multihost.share(list(enumerate(self._cases))):
            found = flows_of(case, sample := case.read())
            own.append((position, measured(sample, found | {"zero": np.zeros_like(next(iter(found.values())))})))
            rows += [pictures.row(sample, found)] if len(rows) < pictures.SHOWN else []
        each = multihost.gather_in_order(own)
        scores = mean_scores(each)
        kind = deciding_metric(self._config).partition("_")[0]
        cases = [{"pair": case.name, **found} for case, found in zip(self._cases, each, strict=True)]
        return Evaluation(scores, scores.get(f"{kind}_zero"), pictures=pictures.sheets(rows), cases=cases)
