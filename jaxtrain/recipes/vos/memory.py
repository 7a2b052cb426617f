"""What a block remembers of earlier frames."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

NEVER = 9999  # The gap of a model that keeps only given frames in its long-term memory.


class Entry(NamedTuple):
    """One frame as one block remembers it: key (B, h, w, D) and value (B, h, w, C)."""

    key: Array
    value: Array


class Memory(NamedTuple):
    """One block's memories. The long-term one is a fixed number of slots, so that filling it recompiles nothing."""

    long: Entry  # (B, slots, h, w, ...)
    filled: Array  # How many slots, from the first, hold a frame.
    short: Entry

    @classmethod
    def of(cls, entry: Entry, slots: int = 1) -> Self:
        """A memory that holds one frame, as both its long-term and its short-term content."""
        return cls(jax.tree.map(lambda x: x[:, None], entry), jnp.ones((), jnp.int32), entry).grown(slots)

    @property
    def slots(self) -> int:
        return self.long.key.shape[1]

    def grown(self, slots: int) -> Self:
        padding = ((0, 0), (0, slots - self.slots), (0, 0), (0, 0), (0, 0))
        return self._replace(long=jax.tree.map(lambda x: jnp.pad(x, padding), self.long))

    def stored(self, entry: Entry, slot: int | Array) -> Self:
        """With `entry` in a long-term slot: the first free one, or one to overwrite."""
        long = jax.tree.map(lambda slots, x: slots.at[:, slot].set(x), self.long, entry)
        return self._replace(long=long, filled=jnp.maximum(self.filled, slot + 1))
