"""End-point error and the PSNR of the warped previous frame, for each pairing. The baseline is zero flow."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine import processes
from jaxtrain.engine.task import Evaluation, Variables
from jaxtrain.errors import UsageError
from jaxtrain.nn.image_quality import psnr
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.flow import pictures
from jaxtrain.recipes.flow.data import Case, Sample, held_out, read_sized_flow
from jaxtrain.recipes.flow.model import PAIRINGS, flows, is_student


def deciding_metric(config: ConfigDict) -> str:
    """The student's needs no true flow."""
    return "psnr_bb" if is_student(config) else "epe_ss"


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


def estimates(config: ConfigDict, variables: Variables, sample: Sample) -> dict[str, Array]:
    """By pairing, and the teacher's for the hardest one."""
    batch, pairings = {name: x[None] for name, x in sample.items()}, PAIRINGS if "blurry" in sample else ("ss",)
    found = flows(config, variables, batch, pairings)
    if is_student(config):
        found[f"teacher_{pairings[0]}"] = flows(config, variables["frozen"]["teacher"], batch, pairings[:1])[
            pairings[0]
        ]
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
        for position, case in processes.share(list(enumerate(self._cases))):
            found = flows_of(case, sample := case.read())
            own.append((position, measured(sample, found | {"zero": np.zeros_like(next(iter(found.values())))})))
            rows += [pictures.row(sample, found)] if len(rows) < pictures.SHOWN else []
        each = processes.gather_in_order(own)
        scores = {name: float(np.mean([case[name] for case in each])) for name in each[0]}
        kind = deciding_metric(self._config).partition("_")[0]
        cases = [{"pair": case.name, **found} for case, found in zip(self._cases, each, strict=True)]
        return Evaluation(scores, scores.get(f"{kind}_zero"), pictures=pictures.sheets(rows), cases=cases)
