"""Frames and their flow, one sample to a row."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxtrain.data.flow_files import colour_wheel, longest
from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.flow.data import Sample
from jaxtrain.reports.drawing import sheet
from jaxtrain.trees import Variables

SHOWN = 6


def row(sample: Sample, found: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The current frame as the network gets it; the sharp previous one, warped, and its mask; the sharp current one;
    the flow; and the true flow, where it is known. Of several pairings, this shows the blurriest."""
    flow, (current, previous) = found[min(found)], sample["sharp"]
    warped, mask = jax.device_get(jax.jit(warp)(previous[None].astype(np.float32), flow[None]))
    shown = [flow, *([sample["flow"]] if "flow" in sample else [])]
    seen = sample["blurry"][0] if min(found) == "bb" else current
    frames = [seen, previous, warped[0], 255 * mask[0].repeat(3, -1), current]
    return [*(np.nan_to_num(x).astype(np.uint8) for x in frames), *(colour_wheel(x, longest(shown[-1])) for x in shown)]


def sheets(rows: Sequence[Sequence[np.ndarray]]) -> Pictures:
    """One, unless the rows differ in size."""
    if len({cells[0].shape for cells in rows}) == 1:
        return {"flow": sheet(rows)}
    return {f"flow{number}": sheet([cells]) for number, cells in enumerate(rows)}


def of_batch(estimate: Callable, variables: Variables, batch: Batch) -> Pictures:
    samples = [{name: x[row] for name, x in batch.items()} for row in range(len(batch["sharp"]))[:SHOWN]]
    return sheets([row(x, jax.device_get(estimate(variables, x))) for x in samples])
