"""Depthwise convolution for the CPU, where XLA's grouped convolution is tens of times slower than this."""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jirx.ops.linear import LinearPrimitive
from jirx.ops.operands import widened
from jirx.ops.parameters import Ints, Tensor

# Before, after and between the elements of each spatial axis.
Gaps = tuple[tuple[int, int, int], ...]
_LINEAR = LinearPrimitive("depthwise_conv")


def _padded(x: Tensor, gaps: Gaps) -> Tensor:
    return lax.pad(x, x.dtype.type(0), [(0, 0, 0), *gaps, (0, 0, 0)])


def _taps(x: Tensor, window: Ints, strides: Ints, dilations: Ints) -> Iterator[Tensor]:
    """Yields what each position of the window sees, along all axes but the first and the last."""
    reach = [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]
    for start in itertools.product(*(range(0, r + 1, d) for r, d in zip(reach, dilations, strict=True))):
        limit = [n - r + i for n, r, i in zip(x.shape[1:-1], reach, start, strict=True)]
        yield lax.slice(x, (0, *start, 0), (x.shape[0], *limit, x.shape[-1]), (1, *strides, 1))


def shifted_sum(x: Tensor, kernel: Tensor, strides: Ints, gaps: Gaps, dilations: Ints) -> Tensor:
    """Adds shifted slices of `x`, weighted by `kernel`, `[*window, channels]`. XLA makes that one loop.

    `x` has its channels last. If it has only one, that is broadcast.
    """
    window = kernel.shape[:-1]
    # Half-precision terms add up in float32, as they do in a matrix product.
    taps = _taps(_padded(widened(x), gaps), window, strides, dilations)
    rows = widened(kernel).reshape(math.prod(window), *(1,) * len(window), kernel.shape[-1])
    return functools.reduce(lax.add, map(lax.mul, taps, lax.split(rows, [1] * len(rows)))).astype(x.dtype)


_differentiable = jax.custom_jvp(shifted_sum, nondiff_argnums=(2, 3, 4))
# The jit traces and lowers once what several layers repeat.
depthwise = jax.jit(_differentiable, static_argnums=(2, 3, 4))


@_differentiable.defjvp
def _depthwise_jvp(
    strides: Ints, gaps: Gaps, dilations: Ints, primals: tuple[Tensor, Tensor], dots: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """The derived transpose would pad and add a whole tensor for each tap. This one is a convolution too."""
    (x, kernel), geometry = primals, (strides, gaps, dilations)
    y, window, back = depthwise(x, kernel, *geometry), kernel.shape[:-1], []
    axes = zip(x.shape[1:-1], y.shape[1:-1], window, strides, gaps, dilations, strict=True)
    for n, m, size, stride, (low, _, gap), dilation in axes:
        back.append(((size - 1) * dilation - low, (n - 1) * (gap + 1) - (m - 1) * stride + low, stride - 1))
    back_strides = tuple(gap + 1 for _, _, gap in gaps)

    def forward(fixed: list[Tensor], dots: list[Tensor]) -> list[Tensor]:
        return [depthwise(dots[0], fixed[1], *geometry) + depthwise(fixed[0], dots[1], *geometry)]

    def transpose(fixed: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
        (x, kernel), (cotangent,) = fixed, cotangents
        of_x = depthwise(cotangent, lax.rev(kernel, range(len(window))), back_strides, tuple(back), dilations)
        of_kernel = _kernel_gradient(
            _padded(widened(x), gaps), widened(cotangent), window, strides, dilations
        )
        return [of_x, of_kernel.astype(kernel.dtype)]

    return y, _LINEAR(forward, transpose, primals, dots)[0]


def _kernel_gradient(x: Tensor, cotangent: Tensor, window: Ints, strides: Ints, dilations: Ints) -> Tensor:
    """Sums each tap times the cotangent, a row at a time. Summed whole, XLA would first copy every tap."""
    batch, height, *row = cotangent.shape
    reach = (window[0] - 1) * dilations[0] + 1
    lines, weights = lax.collapse(x, 0, 2), lax.collapse(cotangent, 0, 2)

    def add_row(index: Tensor, sums: list[Tensor]) -> list[Tensor]:
        sample, line = jnp.divmod(index, height)
        seen = lax.dynamic_slice_in_dim(lines, sample * x.shape[1] + line * strides[0], reach)
        taps = _taps(lax.slice_in_dim(seen, 0, reach, dilations[0]), window[1:], strides[1:], dilations[1:])
        weight = lax.dynamic_index_in_dim(weights, index)
        return [total + tap * weight for total, tap in zip(sums, taps, strict=True)]

    sums = [jnp.zeros_like(x, shape=(window[0], *row))] * math.prod(window[1:])
    if cotangent.size:
        sums = lax.fori_loop(0, batch * height, add_row, sums)
    return jnp.stack([total.sum(range(1, len(row))) for total in sums], axis=1).reshape(*window, row[-1])
