"""What a block remembers of earlier frames."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array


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

    def stored(self, entry: Entry) -> Self:
        """With `entry` in the first free long-term slot."""
        long = jax.tree.map(lambda slots, x: slots.at[:, self.filled].set(x), self.long, entry)
        return self._replace(long=long, filled=self.filled + 1)
