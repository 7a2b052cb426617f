"""Flow as `.flo` files and colour-wheel pictures."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.flow_files import colour_wheel, longest, write_flo
from jaxtrain.data.footage import open_footage
from jaxtrain.data.images import write_picture
from jaxtrain.engine.task import Program, Request, pixels
from jaxtrain.errors import UsageError
from jaxtrain.recipes.flow.data import held_out
from jaxtrain.recipes.flow.model import network
from jaxtrain.storage.outputs import Output
from jaxtrain.trees import Variables

_Pair = tuple[str, np.ndarray, np.ndarray]


def _flow(config: ConfigDict, variables: Variables, first: Array, second: Array) -> Array:
    flow: Any = network(config).apply({"params": variables["params"]}, first[None] / 255, second[None] / 255)
    return flow[0]


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    request.refuse_mask()
    request.destination.refuse_inside(None if request.input else config.data.root)
    params = jax.device_put({"params": variables["params"]})
    flow_of = jax.jit(partial(_flow, config))
    for name, *frames in _of_footage(request.input, request.destination) if request.input else _of_split(config):
        flow = np.asarray(flow_of(params, *frames))
        write_flo(request.output / f"{name}.flo", flow)
        write_picture(request.output / f"{name}.png", colour_wheel(flow, longest(flow)))


def _of_footage(source: Path, destination: Output) -> Iterator[_Pair]:
    """Each frame with the next."""
    footage, time = open_footage(source), -1
    destination.require_free([f"{footage.stem(0)}.flo", f"{footage.stem(0)}.png"])
    for time, (first, second) in enumerate(pairwise(footage.watched())):
        yield footage.stem(time), first, second
    if time < 0:
        raise UsageError(f"--input={source} has one frame, and flow needs two.")


def _of_split(config: ConfigDict) -> Iterator[_Pair]:
    for case in held_out(config):
        sample = case.read()
        current, previous = sample.get("blurry", sample["sharp"])
        yield case.name, current, previous


def programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    return {"flow": Program(partial(_flow, config, variables), (pixels(*config.export.size, 3),) * 2)}
