"""Times the deformable convolution at the shapes that DLA-34 has for a 544x960 frame.

python benchmarks/deformable.py

Where torchvision is installed, its operator is timed in turn with ours.
"""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from jaxtrain import runtime

runtime.configure()

import jax
import numpy as np
from measuring import spread

from jaxtrain.nn.deformable import deformable_conv

SHAPES = [(136, 240, 64, 64), (68, 120, 128, 64), (34, 60, 256, 128), (17, 30, 512, 256)]
REPEATS = 5


def ours(inputs: list[np.ndarray], backward: bool) -> Callable:
    with_gradients = jax.value_and_grad(lambda *x: (deformable_conv(*x) ** 2).sum(), range(4))
    run = partial(jax.jit(with_gradients if backward else deformable_conv), *jax.device_put(inputs))
    return lambda: jax.block_until_ready(run())


def torchvisions(inputs: list[np.ndarray], backward: bool) -> Callable:
    torch, operator = import_module("torch"), import_module("torchvision.ops").deform_conv2d
    arrays = [np.moveaxis(x.reshape(*x.shape[:3], -1), 3, 1) for x in inputs[:3]] + [inputs[3].transpose(3, 2, 0, 1)]
    x, offsets, mask, kernel = tensors = [torch.tensor(x.copy(), requires_grad=backward) for x in arrays]
    forward = partial(operator, x, offsets, kernel, padding=1, mask=mask)
    return (lambda: torch.autograd.grad((forward() ** 2).sum(), tensors)) if backward else forward


def seconds(run: Callable) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


for height, width, channels, features in SHAPES:
    shapes = [(1, height, width, *rest) for rest in ((channels,), (9, 2), (9,))] + [(3, 3, channels, features)]
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    for backward in (False, True):
        runs = [make(inputs, backward) for make in (ours, torchvisions)[: 1 + bool(find_spec("torchvision"))]]
        own, *other = np.array([[seconds(run) for run in runs] for _ in range(1 + REPEATS)][1:]).T
        ratio = f"; {spread(other[0] / own)} times torchvision's speed" if other else ""
        case = f"{height}x{width}, {channels} to {features}, {'both ways' if backward else 'forward'}"
        print(f"{case}: {spread(own)} s{ratio}")
