"""Stacked LSTM, GRU and Elman layers, with PyTorch's gate order, parameters and initialisation."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.conv import matmul
from jaxtrain.nn.layers import Dropout, uniform


class Cell(NamedTuple):
    # The step maps the projections of the input and of the hidden state, both (B, gates * width), and the state
    # (state_parts, B, width), to the new state. The state's first part is the hidden state, which is also the output.
    step: Callable[[Array, Array, Array], Array]
    gates: int
    state_parts: int


def _lstm_step(from_input: Array, from_hidden: Array, state: Array) -> Array:
    input_gate, forget_gate, candidate, output_gate = jnp.split(from_input + from_hidden, 4, -1)
    cell_state = nn.sigmoid(forget_gate) * state[1] + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jnp.stack([nn.sigmoid(output_gate) * jnp.tanh(cell_state), cell_state])


def _gru_step(from_input: Array, from_hidden: Array, state: Array) -> Array:
    gates_end = 2 * state.shape[-1]
    reset_gate, update_gate = jnp.split(nn.sigmoid((from_input + from_hidden)[:, :gates_end]), 2, -1)
    candidate_weight = 1 - update_gate
    candidate = jnp.tanh(from_input[:, gates_end:] + reset_gate * from_hidden[:, gates_end:])
    return candidate_weight * candidate + update_gate * state


def _elman_step(from_input: Array, from_hidden: Array, state: Array) -> Array:
    return jnp.tanh(from_input + from_hidden)[None]


CELLS = {
    "lstm": Cell(_lstm_step, gates=4, state_parts=2),
    "gru": Cell(_gru_step, gates=3, state_parts=1),
    "tanh": Cell(_elman_step, gates=1, state_parts=1),
}


class Recurrent(nn.Module):
    """A stack of recurrent layers over padded sequences, whose state is float32 (layers, state_parts, B, width)."""

    kind: str  # A key of `CELLS`.
    width: int
    layers: int
    bidirectional: bool = False
    dropout: float = 0.0  # The dropout rate between the layers.

    def fresh_state(self, batch: int) -> Array:
        return jnp.zeros((self.layers, CELLS[self.kind].state_parts, batch, self.width))

    @nn.compact
    def __call__(self, x: Array, lengths: Array, state: Array, keys: Array | None = None) -> tuple[Array, Array]:
        """Returns the outputs (B, T, width) for x (B, T, C), and the final state of the forward direction.

        Steps beyond an example's length (B,) leave its state unchanged. The two directions are concatenated between
        layers, and added after the last.
        """
        is_valid = jnp.arange(x.shape[1])[:, None, None] < lengths[:, None]
        final_states = []
        for layer in range(self.layers):
            if layer > 0:
                x = Dropout(self.dropout, name=f"dropout{layer}")(x, keys)
            forward, final_state = self._run_direction(f"l{layer}", x, is_valid, state[layer])
            final_states.append(final_state)
            if not self.bidirectional:
                x = forward
                continue
            zero_state = jnp.zeros_like(final_state)
            backward, _ = self._run_direction(f"l{layer}_reverse", x, is_valid, zero_state, reverse=True)
            x = forward + backward if layer == self.layers - 1 else jnp.concatenate([forward, backward], -1)
        return x, jnp.stack(final_states)

    def _run_direction(
        self, suffix: str, x: Array, is_valid: Array, state: Array, reverse: bool = False
    ) -> tuple[Array, Array]:
        """Returns the outputs (B, T, width) and the final state of one direction of one layer."""
        cell = CELLS[self.kind]
        init = uniform(self.width**-0.5)
        gate_units = cell.gates * self.width
        input_weight = self.param(f"weight_ih_{suffix}", init, (gate_units, x.shape[-1]))
        hidden_weight = self.param(f"weight_hh_{suffix}", init, (gate_units, self.width))
        input_bias = self.param(f"bias_ih_{suffix}", init, (gate_units,))
        hidden_bias = self.param(f"bias_hh_{suffix}", init, (gate_units,))
        hidden_kernel = hidden_weight.T.astype(x.dtype)

        def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            from_input, step_is_valid = inputs
            from_hidden = state[0].astype(x.dtype) @ hidden_kernel + hidden_bias
            state = jnp.where(step_is_valid, cell.step(from_input, from_hidden, state), state)
            return state, state[0].astype(x.dtype)

        projected_inputs = matmul(x.swapaxes(0, 1), input_weight.T.astype(x.dtype)) + input_bias
        state, outputs = lax.scan(step, state, (projected_inputs, is_valid), reverse=reverse)
        return outputs.swapaxes(0, 1), state
