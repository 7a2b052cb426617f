"""Attention within a window round each query, as masked matrix products over tiles of the grid."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxtrain.nn.attention import EXCLUDED, Drop, attention_scores, split_heads

_TILE = 16  # Smaller tiles waste fewer products, but copy each key more often.


class _Axis(NamedTuple):
    """How one axis of the grid is cut. Tile i has `tile` queries from i * tile, and `span` keys from `starts[i]`."""

    tile: int
    span: int
    starts: tuple[int, ...]
    window: int

    @property
    def table(self) -> np.ndarray:
        """(tiles, tile, window, span): True where a query's offset leads to a key."""
        first_queries = np.arange(len(self.starts)) * self.tile - self.starts
        reached = first_queries[:, None, None] + np.arange(self.tile)[:, None] + np.arange(self.window)
        return (reached - self.window // 2)[..., None] == np.arange(self.span)


@cache
def _cut(length: int, window: int) -> _Axis:
    tile = length if length < 1.5 * _TILE else -(-length // -(-length // _TILE))
    firsts, radius = range(0, length, tile), window // 2
    span = max(min(length, first + tile + radius) - max(0, first - radius) for first in firsts)
    return _Axis(tile, span, tuple(min(max(0, first - radius), length - span) for first in firsts), window)


def _query_tiles(x: Array, rows: _Axis, columns: _Axis) -> Array:
    """(B, H, W, C) -> (B * tiles, queries, C)."""
    counts = len(rows.starts), len(columns.starts)
    x = jnp.pad(
        x, ((0, 0), (0, counts[0] * rows.tile - x.shape[1]), (0, counts[1] * columns.tile - x.shape[2]), (0, 0))
    )
    x = x.reshape(len(x), counts[0], rows.tile, counts[1], columns.tile, -1).swapaxes(2, 3)
    return x.reshape(-1, rows.tile * columns.tile, x.shape[-1])


def _key_tiles(x: Array, rows: _Axis, columns: _Axis) -> Array:
    """(B, H, W, C) -> (B * tiles, keys, C)."""
    tiles = [x[:, top : top + rows.span, left : left + columns.span] for top in rows.starts for left in columns.starts]
    return jnp.stack(tiles, 1).reshape(-1, rows.span * columns.span, x.shape[-1])


def _pairs(combine: Callable, of_rows: ArrayLike, of_columns: ArrayLike) -> Array:
    """Two tables (tiles, tile, n) along the axes -> one (1, tiles, 1, queries, n * n) of the grid."""
    both = combine(jnp.asarray(of_rows)[:, None, :, None, :, None], jnp.asarray(of_columns)[None, :, None, :, None, :])
    return both.reshape(1, -1, 1, both.shape[2] * both.shape[3], both.shape[4] * both.shape[5])


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _relabel(x: Array, rows: _Axis, columns: _Axis, to_keys: bool) -> Array:
    """Turns (B * tiles, heads, queries, offsets) into (..., keys), or back. What has no counterpart is 0.

    Each direction is the other's derivative, which spares the scatter that a gather's would be.
    """
    tables = [axis.table.swapaxes(2, 3) if to_keys else axis.table for axis in (rows, columns)]
    tiled = x.reshape(-1, len(rows.starts) * len(columns.starts), *x.shape[1:])

    def gathered() -> Array:
        index = _pairs(lambda row, column: row * tables[1].shape[3] + column, *(table.argmax(3) for table in tables))
        found = jnp.take_along_axis(tiled, index, -1, mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(_pairs(jnp.logical_and, *(table.any(3) for table in tables)), found, 0)

    def multiplied() -> Array:
        (tiles_y, y, _, i), (tiles_x, queries_x, _, j) = (table.shape for table in tables)
        grid = x.reshape(-1, tiles_y, tiles_x, x.shape[1], y, queries_x, i, j)
        grid = jnp.einsum("bmnhyxij,nxJj->bmnhyxiJ", grid, jnp.asarray(tables[1], x.dtype))
        return jnp.einsum("bmnhyxiJ,myIi->bmnhyxIJ", grid, jnp.asarray(tables[0], x.dtype)).reshape(
            *tiled.shape[:-1], -1
        )

    return lax.platform_dependent(tpu=multiplied, default=gathered).reshape(*x.shape[:-1], -1)


_relabel.defvjp(
    lambda x, *cuts: (_relabel(x, *cuts), None),
    lambda rows, columns, to_keys, _, cotangent: (_relabel(cotangent, rows, columns, not to_keys),),
)


def local_attention(
    query: Array,
    key: Array,
    value: Array,
    offset_scores: Array,
    offset_values: Array | None = None,
    drop: Drop | None = None,
) -> Array:
    """Each query attends to the n x n keys around its own position that lie on the grid.

    query, key: (B, H, W, D); value: (B, H, W, C). Returns (B, H, W, C).
    offset_scores: (B, H, W, heads, n, n), added to the score of the key at each offset.
    offset_values: (heads, C / heads, n, n), added to the value at each offset.
    """
    batch, height, width, heads, window, _ = offset_scores.shape
    cuts = rows, columns = _cut(height, window), _cut(width, window)
    by_offset = split_heads(_query_tiles(offset_scores.reshape(batch, height, width, -1), *cuts), heads)
    scores = attention_scores(_query_tiles(query, *cuts), _key_tiles(key, *cuts), heads) + _relabel(
        by_offset, *cuts, True
    )
    inside = _pairs(jnp.logical_and, rows.table.any(2), columns.table.any(2))
    weights = jax.nn.softmax(jnp.where(inside, scores.reshape(batch, -1, *scores.shape[1:]), EXCLUDED))
    weights = (drop(weights) if drop else weights).reshape(scores.shape).astype(value.dtype)

    result = weights @ split_heads(_key_tiles(value, *cuts), heads)
    if offset_values is not None:
        result += _relabel(weights, *cuts, False) @ lax.collapse(offset_values, 2).swapaxes(1, 2)
    result = result.reshape(batch, len(rows.starts), len(columns.starts), heads, rows.tile, columns.tile, -1)
    result = result.transpose(0, 1, 4, 2, 5, 3, 6)
    return result.reshape(batch, len(rows.starts) * rows.tile, -1, value.shape[-1])[:, :height, :width]
