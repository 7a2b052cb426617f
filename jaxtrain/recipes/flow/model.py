"""The network of a config. A sample's two frames are the current one and the previous one, in that order."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.engine.task import Batch
from jaxtrain.nn.liteflownet import LiteFlowNet, Shape
from jaxtrain.trees import Tensors, Variables

PAIRINGS = ("bb", "bs", "sb", "ss")  # Whether the current and the previous frame are blurry or sharp.
_KINDS = {"b": "blurry", "s": "sharp"}
_TEACHER = "teacher.params."


def is_student(config: ConfigDict) -> bool:
    return config.loss.name != "supervised"


def network(config: ConfigDict) -> LiteFlowNet:
    return LiteFlowNet(Shape(**config.model), compute_dtype(config.precision))


def random_variables(config: ConfigDict, key: Array) -> Variables:
    return dict(network(config).init(key, *jnp.zeros((2, 1, 32, 32, 3))))


def flows(config: ConfigDict, variables: Variables, batch: Batch, pairings: Sequence[str]) -> dict[str, Array]:
    """By pairing, (B, H, W, 2)."""
    used = sorted({(letter, time) for pairing in pairings for time, letter in enumerate(pairing)})
    frames = [batch[_KINDS[letter]][:, time] / 255 for letter, time in used]
    pairs = [(used.index((current, 0)), used.index((previous, 1))) for current, previous in map(tuple, pairings)]
    found: Any = network(config).apply({"params": variables["params"]}, frames, pairs, method=LiteFlowNet.between)
    return dict(zip(pairings, found, strict=True))


def adapt_tensors(config: ConfigDict, tensors: Tensors) -> Tensors:
    """Either stage takes either's weights. Those without a teacher become the teacher too."""
    own = {name: x for name, x in tensors.items() if not name.startswith(_TEACHER)}
    return {_TEACHER + name: x for name, x in own.items()} | tensors if is_student(config) else own


def starting_as_the_teacher(variables: Variables) -> Variables:
    return variables | {"params": variables["frozen"]["teacher"]["params"]}
