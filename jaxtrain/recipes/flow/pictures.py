"""Pictures of frames and their flow, with one sample in each row."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxtrain.data.flow_files import flow_display_scale, flow_to_rgb
from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.flow.data import Sample
from jaxtrain.reports.drawing import tile_rows
from jaxtrain.trees import Variables

MAX_ROWS = 6


def draw_row(sample: Sample, flows: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Returns the cells, each uint8 (H, W, 3), that show the blurriest pairing among `flows`.

    They are the current frame as the network got it, the sharp previous frame, its warp, the warp's validity mask,
    the sharp current frame, the estimated flow and, if there is one, the ground-truth flow.
    """
    pairing = "bb" if "bb" in flows else "ss"
    flow = flows[pairing]
    current, previous = sample["sharp"]
    network_input = sample["blurry"][0] if pairing == "bb" else current
    warped, mask = jax.device_get(jax.jit(warp)(previous[None].astype(np.float32), flow[None]))
    frames = [network_input, previous, warped[0], 255 * mask[0].repeat(3, -1), current]
    cells = [np.nan_to_num(frame).astype(np.uint8) for frame in frames]

    # Both flows share one colour scale, which is the ground truth's if there is one.
    max_length = flow_display_scale(sample.get("flow", flow))
    cells.append(flow_to_rgb(flow, max_length))
    if "flow" in sample:
        cells.append(flow_to_rgb(sample["flow"], max_length))
    return cells


def draw_sheets(rows: Sequence[Sequence[np.ndarray]]) -> Pictures:
    """Returns one picture of all rows or, if they differ in size, a picture for each."""
    if len({cells[0].shape for cells in rows}) == 1:
        return {"flow": tile_rows(rows)}
    return {f"flow{index}": tile_rows([cells]) for index, cells in enumerate(rows)}


def draw_batch(estimate_sample_flows: Callable, variables: Variables, batch: Batch) -> Pictures:
    rows = []
    for index in range(min(len(batch["sharp"]), MAX_ROWS)):
        sample = {name: array[index] for name, array in batch.items()}
        flows = jax.device_get(estimate_sample_flows(variables, sample))
        rows.append(draw_row(sample, flows))
    return draw_sheets(rows)
