"""3x3 and 5x5 convolutions at stride 1 in Winograd's form (Lavin and Gray, 2016), for a CPU.

The output is cut into square tiles. In a suitable basis, a tile of side m and a kernel of side k take (m + k - 1)^2
multiplications per pair of channels in place of m^2 k^2, and they form one batched matrix product. The changes of basis
are matrix products too, because XLA compiles those far sooner than the equivalent sums. Everything is in float32.
"""

import math
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.fusion import fusion_barrier

KERNEL_SIZES = (3, 5)
_POINTS = (0, 1, -1, 0.5, -2)  # Where the polynomials are evaluated, besides infinity. These round less than ±2.
_MIN_CHANNELS = 64  # With fewer, the changes of basis cost more than the product saves.
_MIN_CHANNELS_FOR_GRADIENT = 32
_MIN_PIXELS = 256  # With fewer, so does that of the kernel.
_MIN_PIXELS_FOR_LARGE_TILES = 2048
_VALUES_PER_CHUNK = 2**20  # The arrays of such a chunk stay in the L3 cache.
_MIN_TILES_PER_CHUNK = 256  # Each chunk reads all of the weights.


class _Basis(NamedTuple):
    """Matrices that act on flattened squares, with n = (m + k - 1)^2."""

    inputs: np.ndarray  # (n, n)
    kernel: np.ndarray  # (n, k * k)
    outputs: np.ndarray  # (m * m, n)


@cache
def _basis(side: int, size: int) -> _Basis:
    window = side + size - 1

    def evaluation(coefficients: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: window - 1], coefficients, increasing=True), np.eye(coefficients)[-1]])

    along_one_axis = np.linalg.inv(evaluation(window)).T, evaluation(size), evaluation(side).T
    return _Basis(*(np.kron(matrix, matrix).astype(np.float32) for matrix in along_one_axis))


def pays(shape: tuple[int, ...], features: int, *, for_kernel_gradient: bool = False) -> bool:
    """Returns whether this form is the faster one, between an array (B, H, W, C) and one with `features` channels."""
    least_channels = _MIN_CHANNELS_FOR_GRADIENT if for_kernel_gradient else _MIN_CHANNELS
    return min(shape[3], features) >= least_channels and math.prod(shape[:3]) >= _MIN_PIXELS


class _Tiling(NamedTuple):
    """The tiles of an output (B, H, W, O). They are processed in equal chunks, of which the last may be padded."""

    side: int
    batch: int
    rows: int
    columns: int
    chunks: int

    @classmethod
    def of(cls, batch: int, height: int, width: int, size: int, channels: int) -> "_Tiling":
        side = 4 if size == 3 and batch * height * width >= _MIN_PIXELS_FOR_LARGE_TILES else 2
        rows, columns = math.ceil(height / side), math.ceil(width / side)
        tiles_per_chunk = max(_MIN_TILES_PER_CHUNK, _VALUES_PER_CHUNK // ((side + size - 1) ** 2 * channels))
        return cls(side, batch, rows, columns, chunks=math.ceil(batch * rows * columns / tiles_per_chunk))

    @property
    def tile_count(self) -> int:
        return self.batch * self.rows * self.columns

    def pixels(self, shape: tuple[int, ...], padding: int, window: int) -> Array:
        """Returns (chunks, window^2, tiles): the square at each tile, as indices of B * H * W pixels, or -1."""
        _, height, width, _ = shape
        tile = jnp.arange(math.ceil(self.tile_count / self.chunks) * self.chunks).reshape(self.chunks, 1, -1)
        example, row, column = tile // (self.rows * self.columns), tile // self.columns % self.rows, tile % self.columns
        down, across = np.divmod(np.arange(window**2)[:, None], window)
        y, x = self.side * row + down - padding, self.side * column + across - padding
        is_inside = (example < self.batch) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return jnp.where(is_inside, (example * height + y) * width + x, -1)


def _change_basis(matrix: np.ndarray, x: Array) -> Array:
    """Maps (k, ...) to (len(matrix), ...)."""
    return (matrix @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


def _as_rows(x: Array) -> Array:
    return fusion_barrier(x.astype(jnp.float32).reshape(-1, x.shape[3]))


def _take(rows: Array, pixels: Array) -> Array:
    return jnp.where(pixels[..., None] < 0, 0, rows.at[pixels].get(mode="clip", wrap_negative_indices=False))


def convolve(x: Array, kernel: Array, padding: int, *, transposed: bool = False) -> Array:
    """Convolves x (B, H, W, C) with a kernel (k, k, C, O) or, if `transposed`, with a flipped one (k, k, O, C)."""
    size = len(kernel)
    height, width = (side + 2 * padding - size + 1 for side in x.shape[1:3])
    tiling = _Tiling.of(len(x), height, width, size, max(kernel.shape[2:]))
    side, basis, rows = tiling.side, _basis(tiling.side, size), _as_rows(x)
    taps = lax.collapse(kernel.astype(jnp.float32), 0, 2)
    weights = _change_basis(basis.kernel[:, ::-1] if transposed else basis.kernel, taps)

    def convolve_chunk(pixels: Array) -> Array:
        inputs = _change_basis(basis.inputs, _take(rows, pixels))
        products = jnp.einsum("ntc,noc->nto" if transposed else "ntc,nco->nto", inputs, weights)
        return _change_basis(basis.outputs, products).swapaxes(0, 1)

    chunks = lax.map(convolve_chunk, fusion_barrier(tiling.pixels(x.shape, padding, side + size - 1)))
    tiles = lax.collapse(chunks, 0, 2)[: tiling.tile_count].reshape(-1, tiling.columns, side, side, chunks.shape[-1])
    output = tiles.swapaxes(1, 2).reshape(len(x), tiling.rows * side, tiling.columns * side, -1)
    return fusion_barrier(output[:, :height, :width].astype(x.dtype))


def kernel_gradient(x: Array, cotangent: Array, size: int, padding: int) -> Array:
    """Returns the gradient (k, k, C, O) of `convolve`'s kernel."""
    batch, height, width, features = cotangent.shape
    tiling = _Tiling.of(batch, height, width, size, max(x.shape[3], features))
    side, basis = tiling.side, _basis(tiling.side, size)
    input_rows, output_rows = _as_rows(x), _as_rows(cotangent)

    def chunk_gradient(pixels: tuple[Array, Array]) -> Array:
        inputs = _change_basis(basis.inputs, _take(input_rows, pixels[0]))
        outputs = _change_basis(basis.outputs.T, _take(output_rows, pixels[1]))
        return _change_basis(basis.kernel.T, jnp.einsum("ntc,nto->nco", inputs, outputs))

    pixels = tiling.pixels(x.shape, padding, side + size - 1), tiling.pixels(cotangent.shape, 0, side)
    return lax.map(chunk_gradient, fusion_barrier(pixels)).sum(0).reshape(size, size, x.shape[3], features)
