"""Sliding-window attention on a 2D grid, computed as masked matrix products over tiles.

The queries are cut into tiles. Each tile attends to the slightly larger, overlapping tile of keys that covers all of
its windows, and the pairs outside a query's window are masked.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxtrain.nn.attention import EXCLUDED, DropoutFunction, attention_scores, split_heads

_TILE_SIZE = 16  # Smaller tiles waste fewer products on masked pairs, but copy each key more often.


class _Tiling(NamedTuple):
    """The tiles along one axis. Tile i has the queries from i * `queries` on, and the keys from `key_starts[i]` on."""

    queries: int  # The number of queries in a tile.
    keys: int  # The number of keys in a tile.
    key_starts: tuple[int, ...]
    window: int

    @property
    def tiles(self) -> int:
        return len(self.key_starts)

    @property
    def offset_table(self) -> np.ndarray:
        """A boolean table (tiles, queries, window, keys) that is true where a query plus an offset is that key."""
        first_queries = np.arange(self.tiles) * self.queries - self.key_starts
        queries = first_queries[:, None] + np.arange(self.queries)
        offsets = np.arange(self.window) - self.window // 2
        return (queries[..., None] + offsets)[..., None] == np.arange(self.keys)


@cache
def _make_tiling(length: int, window: int) -> _Tiling:
    """Cuts an axis into tiles of one size, which is as small as their number allows."""
    tile_count = 1 if length < 1.5 * _TILE_SIZE else math.ceil(length / _TILE_SIZE)
    queries = math.ceil(length / tile_count)
    query_starts = range(0, length, queries)
    radius = window // 2
    keys = max(min(length, start + queries + radius) - max(0, start - radius) for start in query_starts)
    key_starts = tuple(min(max(0, start - radius), length - keys) for start in query_starts)
    return _Tiling(queries, keys, key_starts, window)


def _query_tiles(x: Array, rows: _Tiling, columns: _Tiling) -> Array:
    """Cuts (B, H, W, C) into disjoint, zero-padded tiles (B * tiles, queries, C)."""
    batch, height, width, channels = x.shape
    bottom = rows.tiles * rows.queries - height
    right = columns.tiles * columns.queries - width
    padded = jnp.pad(x, ((0, 0), (0, bottom), (0, right), (0, 0)))
    tiles = padded.reshape(batch, rows.tiles, rows.queries, columns.tiles, columns.queries, channels).swapaxes(2, 3)
    return tiles.reshape(-1, rows.queries * columns.queries, channels)


def _key_tiles(x: Array, rows: _Tiling, columns: _Tiling) -> Array:
    """Cuts (B, H, W, C) into overlapping tiles (B * tiles, keys, C)."""
    tiles = [
        x[:, top : top + rows.keys, left : left + columns.keys]
        for top in rows.key_starts
        for left in columns.key_starts
    ]
    return jnp.stack(tiles, 1).reshape(-1, rows.keys * columns.keys, x.shape[-1])


def _combine_axes(combine: Callable, row_table: ArrayLike, column_table: ArrayLike) -> Array:
    """Combines a table (tiles, queries, n) for each axis into one (1, tiles, 1, queries, n * n) for the grid."""
    grid = combine(
        jnp.asarray(row_table)[:, None, :, None, :, None], jnp.asarray(column_table)[None, :, None, :, None, :]
    )
    return grid.reshape(1, -1, 1, grid.shape[2] * grid.shape[3], grid.shape[4] * grid.shape[5])


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _reindex(x: Array, rows: _Tiling, columns: _Tiling, to_keys: bool) -> Array:
    """Converts (B * tiles, heads, queries, offsets) to (..., keys), or back. What has no counterpart becomes 0.

    Each direction is the other's transpose, so the backward pass is a gather too, and not a slow scatter.
    """
    # Both tables are (tiles, queries, output index, input index).
    row_table, column_table = rows.offset_table, columns.offset_table
    if to_keys:
        row_table, column_table = row_table.swapaxes(2, 3), column_table.swapaxes(2, 3)
    by_tile = x.reshape(-1, rows.tiles * columns.tiles, *x.shape[1:])
    input_rows, input_columns = row_table.shape[3], column_table.shape[3]

    def by_gather() -> Array:
        indices = _combine_axes(
            lambda row, column: row * input_columns + column, row_table.argmax(3), column_table.argmax(3)
        )
        values = jnp.take_along_axis(by_tile, indices, -1, mode="promise_in_bounds", wrap_negative_indices=False)
        has_counterpart = _combine_axes(jnp.logical_and, row_table.any(3), column_table.any(3))
        return jnp.where(has_counterpart, values, 0)

    def by_matmul() -> Array:
        heads = x.shape[1]
        grid = x.reshape(-1, rows.tiles, columns.tiles, heads, rows.queries, columns.queries, input_rows, input_columns)
        grid = jnp.einsum("bmnhyxij,nxJj->bmnhyxiJ", grid, jnp.asarray(column_table, x.dtype))
        grid = jnp.einsum("bmnhyxiJ,myIi->bmnhyxIJ", grid, jnp.asarray(row_table, x.dtype))
        return grid.reshape(*by_tile.shape[:-1], -1)

    return lax.platform_dependent(tpu=by_matmul, default=by_gather).reshape(*x.shape[:-1], -1)


def _reindex_forward(x: Array, rows: _Tiling, columns: _Tiling, to_keys: bool) -> tuple[Array, None]:
    return _reindex(x, rows, columns, to_keys), None


def _reindex_backward(rows: _Tiling, columns: _Tiling, to_keys: bool, _: None, cotangent: Array) -> tuple[Array]:
    return (_reindex(cotangent, rows, columns, not to_keys),)


_reindex.defvjp(_reindex_forward, _reindex_backward)


def local_attention(
    query: Array,
    key: Array,
    value: Array,
    offset_scores: Array,
    offset_values: Array | None = None,
    drop: DropoutFunction | None = None,
) -> Array:
    """Returns the attention (B, H, W, C) of each query to those of the n x n keys around it that lie on the grid.

    Args:
      query: (B, H, W, D).
      key: (B, H, W, D).
      value: (B, H, W, C).
      offset_scores: (B, H, W, heads, n, n), a relative position bias that is added to the score at each offset.
      offset_values: (heads, C / heads, n, n), a relative position embedding that is added to the value at each offset.
      drop: dropout for the attention weights.
    """
    batch, height, width, heads, window, _ = offset_scores.shape
    rows, columns = _make_tiling(height, window), _make_tiling(width, window)
    bias = split_heads(_query_tiles(offset_scores.reshape(batch, height, width, -1), rows, columns), heads)
    scores = attention_scores(_query_tiles(query, rows, columns), _key_tiles(key, rows, columns), heads)
    scores += _reindex(bias, rows, columns, to_keys=True)

    in_window = _combine_axes(jnp.logical_and, rows.offset_table.any(2), columns.offset_table.any(2))
    weights = jax.nn.softmax(jnp.where(in_window, scores.reshape(batch, -1, *scores.shape[1:]), EXCLUDED))
    if drop:
        weights = drop(weights)
    weights = weights.reshape(scores.shape).astype(value.dtype)

    output = weights @ split_heads(_key_tiles(value, rows, columns), heads)
    if offset_values is not None:
        output += _reindex(weights, rows, columns, to_keys=False) @ lax.collapse(offset_values, 2).swapaxes(1, 2)
    output = output.reshape(batch, rows.tiles, columns.tiles, heads, rows.queries, columns.queries, -1)
    output = output.transpose(0, 1, 4, 2, 5, 3, 6).reshape(batch, rows.tiles * rows.queries, -1, value.shape[-1])
    return output[:, :height, :width]
