"""Depthwise convolution for the CPU, where XLA's grouped convolution is tens of times slower than this."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jirx.ops.operands import widened
from jirx.ops.parameters import Ints, Tensor
from jirx.ops.scheduling import after
from jirx.ops.sliding import Geometry, taps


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


def kernel_gradient(x: Tensor, cotangent: Tensor, window: Ints, geometry: Geometry) -> Tensor:
    """Sums each tap times the cotangent, a row at a time. Summed whole, XLA would first copy every tap."""
    (strides, dilations, _), (batch, height, *row) = geometry, cotangent.shape
    padded = geometry.padded(widened(after(x, cotangent)))
    reach = (window[0] - 1) * dilations[0] + 1
    lines, weights = lax.collapse(padded, 0, 2), lax.collapse(widened(cotangent), 0, 2)

    def add_row(index: Tensor, sums: list[Tensor]) -> list[Tensor]:
        sample, line = jnp.divmod(index, height)
        near = lax.dynamic_slice_in_dim(lines, sample * padded.shape[1] + line * strides[0], reach)
        seen = taps(lax.slice_in_dim(near, 0, reach, dilations[0]), window[1:], strides[1:], dilations[1:])
        weight = lax.dynamic_index_in_dim(weights, index)
        return [total + tap * weight for total, tap in zip(sums, seen, strict=True)]

    sums = [jnp.zeros_like(padded, shape=(window[0], *row))] * math.prod(window[1:])
    if cotangent.size:
        sums = lax.fori_loop(0, batch * height, add_row, sums)
    gradient = jnp.stack([total.sum(range(1, len(row))) for total in sums], axis=1)
    return gradient.reshape(*window, row[-1]).astype(x.dtype)
