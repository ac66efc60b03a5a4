"""Faster ways for the convolutions with few outputs, which XLA runs on one CPU thread."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jirx.ops.depthwise import Gaps, shifted_sum
from jirx.ops.parameters import Ints, Tensor

Convolution = Callable[[Tensor, Tensor], Tensor]
# Winograd's F(4, 3) makes 4 outputs from 6 inputs. With these points it rounds like a direct convolution.
_POINTS = (0, 0.75, -0.75, 1.5, -1.5)
_TILE, _SPAN = 4, 6


def narrow_convolution(
    x: Tensor, kernel: Tensor, strides: Ints, gaps: Gaps, dilations: Ints
) -> Convolution | None:
    """Returns a faster function for this channels-last convolution, or None. The bounds are measured."""
    *window, channels, outputs = kernel.shape
    if x.dtype != np.float32 or not isinstance(x.size, int) or any(gap for _, _, gap in gaps):
        return None
    pixels = math.prod(x.shape[1:-1])
    if math.prod(window) * channels <= 27 and outputs <= 24 and pixels >= 32768:
        return functools.partial(_by_planes, strides=strides, gaps=gaps, dilations=dilations)
    is_plain = window == [3, 3] and strides == dilations == (1, 1)
    # Past this size the transformed tiles no longer fit the cache.
    if is_plain and 48 <= channels <= 128 and 32 <= outputs <= 64 and pixels >= 512 and x.size <= 650_000:
        return functools.partial(_winograd, gaps=gaps)
    return None


def _by_planes(x: Tensor, kernel: Tensor, strides: Ints, gaps: Gaps, dilations: Ints) -> Tensor:
    """A first layer as one loop, which reads the planes of an NCHW image without transposing it."""
    planes = enumerate(lax.split(x, [1] * x.shape[-1], axis=-1))
    return functools.reduce(
        lax.add, (shifted_sum(plane, kernel[..., i, :], strides, gaps, dilations) for i, plane in planes)
    )


def _evaluation(degree: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, degree, increasing=True), np.eye(degree)[-1]])


def _mixed(matrix: np.ndarray, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Multiplies a small matrix with the stack of `parts`, as one fused loop. Its rows become a new axis."""
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]
    columns = matrix.astype(np.float32).T
    terms = (
        column.reshape(shape) * lax.expand_dims(part, [axis])
        for column, part in zip(columns, parts, strict=True)
    )
    return functools.reduce(lax.add, terms)


@functools.partial(jax.jit, static_argnames="gaps")
def _winograd(x: Tensor, kernel: Tensor, gaps: Gaps) -> Tensor:
    """A 3 x 3 convolution as 36 matrix products on tiles, with a quarter of the multiplications."""
    batch, channels, outputs = x.shape[0], *kernel.shape[2:]
    height, width = (n + low + high - 2 for n, (low, high, _) in zip(x.shape[1:3], gaps, strict=True))
    rows, columns = -(-height // _TILE), -(-width // _TILE)
    extra = (rows * _TILE - height, columns * _TILE - width)
    tiles = jnp.pad(
        x, [(0, 0), *((low, high + n) for (low, high, _), n in zip(gaps, extra, strict=True)), (0, 0)]
    )
    for axis, count in ((-3, rows), (-2, columns)):
        parts = [
            lax.slice_in_dim(tiles, i, i + (count - 1) * _TILE + 1, _TILE, tiles.ndim + axis)
            for i in range(_SPAN)
        ]
        tiles = _mixed(np.linalg.inv(_evaluation(_SPAN)).T, parts, 0)
        kernel = _mixed(_evaluation(3), jnp.unstack(kernel, axis=0 if axis == -3 else 1), 0)
    products = tiles.reshape(_SPAN**2, -1, channels) @ kernel.reshape(_SPAN**2, channels, outputs)
    y = products.reshape(_SPAN, _SPAN, batch, rows, columns, outputs)
    y = _mixed(_evaluation(_TILE).T, jnp.unstack(y), 4).reshape(_SPAN, batch, rows, -1, outputs)
    y = _mixed(_evaluation(_TILE).T, jnp.unstack(y), 2).reshape(batch, rows * _TILE, -1, outputs)
    return y[:, :height, :width]
