"""Depthwise convolution for the CPU, where XLA's grouped convolution is tens of times slower than this."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jirx.ops.operands import widened
from jirx.ops.parameters import Tensor
from jirx.ops.sliding import Geometry, taps

# LLVM makes a slow inner loop of up to this many channels, so the gradient joins them with the width.
_NARROW = 32


# The jit traces and lowers once what several layers repeat.
@functools.partial(jax.jit, static_argnums=2)
def shifted_sum(x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
    """Adds shifted slices of `x`, weighted by `kernel`, `[*window, channels]`. XLA makes that one loop.

    `x` has its channels last. If it has only one, that is broadcast.
    """
    window = kernel.shape[:-1]
    # Half-precision terms add up in float32, as they do in a matrix product.
    seen = taps(geometry.padded(widened(x)), window, geometry.strides, geometry.dilations)
    rows = widened(kernel).reshape(math.prod(window), *(1,) * len(window), kernel.shape[-1])
    return functools.reduce(lax.add, map(lax.mul, seen, lax.split(rows, [1] * len(rows)))).astype(x.dtype)


def kernel_gradient(x: Tensor, kernel: Tensor, cotangent: Tensor, geometry: Geometry) -> Tensor:
    """Sums each tap times the cotangent, a row at a time. Summed whole, XLA would first copy every tap."""
    (strides, dilations, _), (batch, height, *row), window = geometry, cotangent.shape, kernel.shape[:-1]
    padded, channels, steps = geometry.padded(widened(x)), row[-1], (*strides[1:], 1)
    # Where each tap starts to read. With one gather for all of them, the loop compiles as one kernel.
    corners = np.array([(*np.multiply(tap, dilations), 0) for tap in np.ndindex(window)], np.int32)
    if channels <= _NARROW and strides[-1] == 1:
        padded, row, steps = lax.collapse(padded, -2), [*row[:-2], row[-2] * channels], steps[:-1]
        corners = np.column_stack([corners[:, :-2], corners[:, -2] * channels])
    weights, per_row = widened(cotangent).reshape(-1, row[-1]), math.prod(row[:-1])
    spans = (1, *((n - 1) * step + 1 for n, step in zip(row, steps, strict=True)))
    numbers = lax.GatherDimensionNumbers(tuple(range(1, len(spans))), (0,), tuple(range(len(spans))))
    piece = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)

    def add_row(index: Tensor, total: Tensor) -> Tensor:
        sample = piece(padded, lax.div(index, height), 1)[0]
        near = piece(sample, lax.rem(index, height) * strides[0], (window[0] - 1) * dilations[0] + 1)
        seen = lax.gather(near, corners, numbers, spans, mode="promise_in_bounds")
        seen = lax.slice(seen, (0,) * seen.ndim, seen.shape, (1, *steps))
        return total + seen * piece(weights, index * per_row, per_row).reshape(row)

    total = jnp.zeros_like(padded, shape=(len(corners), *row))
    if cotangent.size:
        total = lax.fori_loop(0, batch * height, add_row, total)
    total = total.reshape(len(corners), math.prod(row) // channels, channels)
    return total.sum(1).reshape(kernel.shape).astype(x.dtype)
