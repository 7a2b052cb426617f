"""Stacked recurrent layers with PyTorch's gates, parameters and initialisation."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.conv import matmul
from jaxtrain.nn.layers import Dropout, uniform


def _lstm(given: Array, own: Array, state: Array) -> Array:
    entering, forgetting, candidate, leaving = jnp.split(given + own, 4, -1)
    cell = nn.sigmoid(forgetting) * state[1] + nn.sigmoid(entering) * jnp.tanh(candidate)
    return jnp.stack([nn.sigmoid(leaving) * jnp.tanh(cell), cell])


def _gru(given: Array, own: Array, state: Array) -> Array:
    width = state.shape[-1]
    reset, update = jnp.split(nn.sigmoid((given + own)[:, : 2 * width]), 2, -1)
    return (1 - update) * jnp.tanh(given[:, 2 * width :] + reset * own[:, 2 * width :]) + update * state


# Each kind's step from the projected input, the projected output and the state; its gates; and its state's parts.
CELLS: dict[str, tuple[Callable[[Array, Array, Array], Array], int, int]] = {
    "lstm": (_lstm, 4, 2),
    "gru": (_gru, 3, 1),
    "tanh": (lambda given, own, state: jnp.tanh(given + own)[None], 1, 1),
}


class Recurrent(nn.Module):
    """The state is float32, (layers, parts, B, width). Frames past an example's length leave it as it is."""

    kind: str
    width: int
    layers: int
    bidirectional: bool = False
    dropout: float = 0.0  # Between the layers.

    def fresh_state(self, batch: int) -> Array:
        return jnp.zeros((self.layers, CELLS[self.kind][2], batch, self.width))

    @nn.compact
    def __call__(self, x: Array, lengths: Array, state: Array, keys: Array | None = None) -> tuple[Array, Array]:
        """(B, T, C) -> (B, T, width), and the forward direction's last state. The last layer's directions are added."""
        inside, states = jnp.arange(x.shape[1])[:, None, None] < lengths[:, None], []
        for layer in range(self.layers):
            x = Dropout(self.dropout, name=f"dropout{layer}")(x, keys) if layer else x
            forward, last = self._direction(f"l{layer}", x, inside, state[layer])
            if self.bidirectional:
                backward, _ = self._direction(f"l{layer}_reverse", x, inside, jnp.zeros_like(last), reverse=True)
                forward = forward + backward if layer == self.layers - 1 else jnp.concatenate([forward, backward], -1)
            x = forward
            states.append(last)
        return x, jnp.stack(states)

    def _direction(
        self, name: str, x: Array, inside: Array, state: Array, reverse: bool = False
    ) -> tuple[Array, Array]:
        cell, gates, _ = CELLS[self.kind]
        shapes = {"weight_ih": x.shape[-1:], "weight_hh": (self.width,), "bias_ih": (), "bias_hh": ()}
        from_input, from_output, input_bias, output_bias = (
            self.param(f"{part}_{name}", uniform(self.width**-0.5), (gates * self.width, *shape))
            for part, shape in shapes.items()
        )
        from_output = from_output.T.astype(x.dtype)

        def step(state: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
            state = jnp.where(
                frame[1], cell(frame[0], state[0].astype(x.dtype) @ from_output + output_bias, state), state
            )
            return state, state[0].astype(x.dtype)

        given = matmul(x.swapaxes(0, 1), from_input.T.astype(x.dtype)) + input_bias
        state, outputs = lax.scan(step, state, (given, inside), reverse=reverse)
        return outputs.swapaxes(0, 1), state
