"""Writes predicted flow as `.flo` files and colour-wheel pictures."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.flow_files import flow_display_scale, flow_to_rgb, write_flo
from jaxtrain.data.footage import open_footage
from jaxtrain.data.images import write_picture
from jaxtrain.engine.task import Program, Request, uint8_spec
from jaxtrain.errors import UsageError
from jaxtrain.recipes.flow.data import list_held_out_pairs
from jaxtrain.recipes.flow.model import ModelSettings, build_network
from jaxtrain.storage.outputs import Output
from jaxtrain.trees import Variables

_NamedPair = tuple[str, np.ndarray, np.ndarray]


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    """Writes the flow between the consecutive frames of `--input` or, without it, of each held-out pair."""
    request.refuse_mask()
    if request.input:
        pairs = _read_consecutive_pairs(request.input, request.destination)
    else:
        request.destination.refuse_inside(config.data.root)
        pairs = _read_held_out_pairs(config)

    variables = jax.device_put({"params": variables["params"]})
    estimate_flow = jax.jit(partial(_estimate_flow, ModelSettings.from_config(config)))
    for name, first, second in pairs:
        flow = np.asarray(estimate_flow(variables, first, second))
        write_flo(request.output / f"{name}.flo", flow)
        write_picture(request.output / f"{name}.png", flow_to_rgb(flow, flow_display_scale(flow)))


def export_programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    frame = uint8_spec(*config.export.size, 3)
    return {"flow": Program(partial(_estimate_flow, ModelSettings.from_config(config), variables), (frame, frame))}


def _estimate_flow(model: ModelSettings, variables: Variables, first: Array, second: Array) -> Array:
    """Returns the flow (H, W, 2) from the first uint8 frame (H, W, 3) to the second."""
    flow: Any = build_network(model).apply({"params": variables["params"]}, first[None] / 255, second[None] / 255)
    return flow[0]


def _read_consecutive_pairs(source: Path, destination: Output) -> Iterator[_NamedPair]:
    footage = open_footage(source)
    destination.require_free([f"{footage.stem(0)}.flo", f"{footage.stem(0)}.png"])
    has_pair = False
    for time, (first, second) in enumerate(pairwise(footage.watched())):
        has_pair = True
        yield footage.stem(time), first, second
    if not has_pair:
        raise UsageError(f"--input={source} has one frame, and flow needs two.")


def _read_held_out_pairs(config: ConfigDict) -> Iterator[_NamedPair]:
    for pair in list_held_out_pairs(config):
        sample = pair.read()
        current, previous = sample.get("blurry", sample["sharp"])
        yield pair.name, current, previous
