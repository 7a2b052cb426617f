"""LiteFlowNet as teacher and student.

A pairing is two letters that say whether the current and the previous frame are blurry (`b`) or sharp (`s`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.engine.task import Batch
from jaxtrain.nn.liteflownet import FlowNetSettings, LiteFlowNet
from jaxtrain.trees import Tensors, Variables

PAIRINGS = ("bb", "bs", "sb", "ss")
_BATCH_KEYS = {"b": "blurry", "s": "sharp"}
_TEACHER_PREFIX = "teacher.params."


def is_student(config: ConfigDict) -> bool:
    return config.loss.name != "supervised"


@dataclass(frozen=True)
class ModelSettings:
    """The architecture, which teacher and student share, and which of the two is being trained."""

    shape: FlowNetSettings
    precision: str
    has_teacher: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(FlowNetSettings(**config.model), config.precision, has_teacher=is_student(config))


def build_network(model: ModelSettings) -> LiteFlowNet:
    return LiteFlowNet(model.shape, compute_dtype(model.precision))


def init_variables(model: ModelSettings, key: Array) -> Variables:
    current, previous = jnp.zeros((2, 1, 32, 32, 3))
    return dict(build_network(model).init(key, current, previous))


def estimate_flows(
    model: ModelSettings, variables: Variables, batch: Batch, pairings: Sequence[str]
) -> dict[str, Array]:
    """Returns the flow (B, H, W, 2) from the current frame to the previous one, for each pairing."""
    # A frame is named by its letter and its place in the pair. Each is encoded once, however many pairings use it.
    frame_ids = sorted({(letter, place) for pairing in pairings for place, letter in enumerate(pairing)})
    frames = [batch[_BATCH_KEYS[letter]][:, place] / 255 for letter, place in frame_ids]
    index_pairs = [(frame_ids.index((pairing[0], 0)), frame_ids.index((pairing[1], 1))) for pairing in pairings]
    network = build_network(model)
    flows: Any = network.apply({"params": variables["params"]}, frames, index_pairs, method=LiteFlowNet.between)
    return dict(zip(pairings, flows, strict=True))


def estimate_sample_flows(model: ModelSettings, variables: Variables, sample: Batch) -> dict[str, Array]:
    """Returns one sample's flow (H, W, 2) for every pairing that it has frames for.

    A student's teacher is run on the blurriest pairing too, and its flow is returned as `teacher_PAIRING`.
    """
    batch = {name: array[None] for name, array in sample.items()}
    pairings = PAIRINGS if "blurry" in sample else ("ss",)
    flows = estimate_flows(model, variables, batch, pairings)
    if model.has_teacher:
        teacher_flows = estimate_flows(model, variables["frozen"]["teacher"], batch, pairings[:1])
        flows |= {f"teacher_{pairing}": flow for pairing, flow in teacher_flows.items()}
    return {name: flow[0] for name, flow in flows.items()}


def adapt_tensors(model: ModelSettings, tensors: Tensors) -> Tensors:
    """Lets either stage load either stage's weights. A student uses a file without a teacher for both networks."""
    network_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_TEACHER_PREFIX)}
    if not model.has_teacher:
        return network_tensors
    default_teacher = {_TEACHER_PREFIX + name: tensor for name, tensor in network_tensors.items()}
    return default_teacher | tensors


def init_student_from_teacher(variables: Variables) -> Variables:
    return variables | {"params": variables["frozen"]["teacher"]["params"]}
