"""Winograd's convolution down the height of an image, which halves the multiplications of three rows.

Six rows of the input are mixed into six others. Each is convolved along the width with its own mixture of the
kernel's rows, and the six results mix into four rows of output, or into two if the kernel has five rows.
Mixing along the width too would save more multiplications, but loses as much time to memory.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jirx.ops.parameters import Ints, Tensor
from jirx.ops.sliding import Geometry, along_joined_rows, xla_convolution

# With these points, and infinity, the result rounds like a direct convolution.
_POINTS = (0, 0.75, -0.75, 1.5, -1.5)
SPAN = len(_POINTS) + 1


def suits(filter_shape: Ints, dtype: Any, strides: Ints, dilations: Ints) -> bool:
    """Whether this is faster for an image that is not tiny. With few channels, mixing costs too much."""
    outputs, channels, *window = filter_shape
    return (
        dtype == np.float32
        and len(window) == 2
        and window[0] in (3, 5)
        and (*strides, dilations[0]) == (1, 1, 1)
        and min(channels, outputs) >= 16
        and channels * outputs * window[1] >= 3 * 16 * 64
    )


def _evaluation(degree: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at the points."""
    return np.vstack([np.vander(_POINTS, degree, increasing=True), np.eye(degree)[-1]])


def _mixture(factors: Iterable[Any], parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, map(operator.mul, factors, parts))


def _mixtures(matrix: np.ndarray, parts: Sequence[Tensor]) -> list[Tensor]:
    """Multiplies a small matrix with the stack of `parts`, in NumPy or JAX."""
    rows = list(matrix.astype(parts[0].dtype))
    if isinstance(parts[0], jax.Array):
        # With the factors hidden from it, XLA compiles one loop for all the mixtures.
        rows = [lax.split(row, [1] * len(row)) for row in lax.optimization_barrier(rows)]
    return [_mixture(row, parts) for row in rows]


def mixed_kernels(kernel: Tensor) -> list[Tensor]:
    """Turns `[height, width, channels, outputs]` into the kernels of the six rows."""
    return _mixtures(_evaluation(len(kernel)), list(kernel))


@functools.partial(jax.jit, static_argnums=(2, 3))
def convolve(x: Tensor, kernels: Sequence[Tensor], window: Ints, geometry: Geometry) -> Tensor:
    """Convolves channels-last images, given the `mixed_kernels` of a kernel that `suits`."""
    if not isinstance(x.shape[1] * x.shape[2], int):
        # Symbolic sizes cannot be cut into tiles, so this undoes the mixing.
        return xla_convolution(
            x, jnp.stack(_mixtures(np.linalg.pinv(_evaluation(window[0])), kernels)), geometry
        )
    height, width = geometry.output_sizes(x.shape[1:3], window)
    tile = SPAN + 1 - window[0]
    count, ((top, bottom, _), (left, right, _)) = -(-height // tile), geometry.gaps
    # Once the rows are joined, the zeros before one also follow the one before it.
    right -= max(min(left, right, (window[1] - 1) * geometry.dilations[1]), 0)
    x = geometry._replace(gaps=((top, bottom + count * tile - height, 0), (left, right, 0))).padded(x)
    rows = [lax.slice_in_dim(x, i, i + (count - 1) * tile + 1, tile, axis=1) for i in range(SPAN)]
    products = (
        along_joined_rows(mixed, kernel, 1, geometry.dilations[1])
        for mixed, kernel in zip(_mixtures(np.linalg.inv(_evaluation(SPAN)).T, rows), kernels, strict=True)
    )
    factors = _evaluation(tile).astype(x.dtype)[..., None, None]
    y = _mixture(factors, (product[:, :, None, :width] for product in products))
    return lax.collapse(y, 1, 3)[:, :height]
