"""The long-term and short-term memory of one propagation block."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array


class Entry(NamedTuple):
    """One frame in one block's memory."""

    key: Array  # (B, h, w, D)
    value: Array  # (B, h, w, C)


class Memory(NamedTuple):
    """One block's memory. The long-term part has a fixed number of slots, so that filling it recompiles nothing."""

    long: Entry  # The arrays have a slot axis: (B, slots, h, w, ...).
    filled: Array  # The number of slots, from the first, that hold a frame.
    short: Entry

    @classmethod
    def of(cls, entry: Entry, slots: int = 1) -> Self:
        """Returns a memory that holds one frame, as both its long-term and its short-term content."""
        long = jax.tree.map(lambda x: x[:, None], entry)
        return cls(long, filled=jnp.ones((), jnp.int32), short=entry).with_slots(slots)

    @property
    def slots(self) -> int:
        return self.long.key.shape[1]

    def with_slots(self, slots: int) -> Self:
        """Returns the memory with its long-term part padded to that many slots."""
        padding = ((0, 0), (0, slots - self.slots), (0, 0), (0, 0), (0, 0))
        return self._replace(long=jax.tree.map(lambda x: jnp.pad(x, padding), self.long))

    def with_long_term(self, entry: Entry) -> Self:
        """Returns the memory with `entry` in its first free long-term slot."""
        long = jax.tree.map(lambda slots, x: slots.at[:, self.filled].set(x), self.long, entry)
        return self._replace(long=long, filled=self.filled + 1)

    def with_short_term(self, entry: Entry) -> Self:
        return self._replace(short=entry)
