"""Depthwise convolution for the CPU, where XLA's grouped convolution is tens of times slower than this."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jirx.ops.linear import LinearPrimitive
from jirx.ops.parameters import Ints, Tensor

# Before, after and between the elements of each spatial axis.
_Padding = tuple[tuple[int, int, int], ...]
_LINEAR = LinearPrimitive("depthwise_conv")


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def depthwise(x: Tensor, kernel: Tensor, strides: Ints, padding: _Padding, dilations: Ints) -> Tensor:
    """Convolves each channel of a channels-last `x` with its part of `kernel`, `[*window, channels]`."""
    taps = _taps(x, kernel.shape[:-1], strides, padding, dilations)
    rows = lax.split(
        kernel.reshape(-1, *(1,) * (x.ndim - 2), x.shape[-1]), [1] * (kernel.size // x.shape[-1])
    )
    # Half-precision terms add up in float32, as they do in a matrix product.
    total = jnp.promote_types(x.dtype, jnp.float32)
    terms = (lax.mul(tap.astype(total), row.astype(total)) for tap, row in zip(taps, rows, strict=True))
    return functools.reduce(lax.add, terms).astype(x.dtype)


def _taps(x: Tensor, window: Ints, strides: Ints, padding: _Padding, dilations: Ints) -> Iterator[Tensor]:
    """Yields what each position of the window sees: shifted slices, which XLA fuses into one loop."""
    # Without the barrier, XLA fuses the padding into every tap and tests the bounds each time.
    x = lax.optimization_barrier(lax.pad(x, x.dtype.type(0), [(0, 0, 0), *padding, (0, 0, 0)]))
    reach = [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]
    for start in itertools.product(*(range(0, r + 1, d) for r, d in zip(reach, dilations, strict=True))):
        limit = [n - r + i for n, r, i in zip(x.shape[1:-1], reach, start, strict=True)]
        yield lax.slice(x, (0, *start, 0), (x.shape[0], *limit, x.shape[-1]), (1, *strides, 1))


@depthwise.__wrapped__.defjvp  # type: ignore[attr-defined]
def _depthwise_jvp(
    strides: Ints,
    padding: _Padding,
    dilations: Ints,
    primals: tuple[Tensor, Tensor],
    dots: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """The derived transpose would pad and add a whole tensor for each tap. This one is a convolution too."""
    (x, kernel), geometry = primals, (strides, padding, dilations)
    y = depthwise(x, kernel, *geometry)
    sizes, window, spatial = x.shape[1:-1], kernel.shape[:-1], tuple(range(x.ndim - 2))
    back = []
    for n, m, size, stride, (low, _, gap), dilation in zip(
        sizes, y.shape[1:-1], window, *geometry, strict=True
    ):
        reach = (size - 1) * dilation
        back.append((reach - low, (n - 1) * (gap + 1) - (m - 1) * stride + low, stride - 1))
    back_strides = tuple(gap + 1 for _, _, gap in padding)

    def forward(fixed: list[Tensor], dots: list[Tensor]) -> list[Tensor]:
        return [depthwise(dots[0], fixed[1], *geometry) + depthwise(fixed[0], dots[1], *geometry)]

    def transpose(fixed: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
        (x, kernel), (cotangent,) = fixed, cotangents
        of_x = depthwise(cotangent, lax.rev(kernel, spatial), back_strides, tuple(back), dilations)
        sums = [(tap * cotangent).sum(range(x.ndim - 1)) for tap in _taps(x, window, *geometry)]
        return [of_x, jnp.stack(sums).reshape(kernel.shape)]

    return y, _LINEAR(forward, transpose, primals, dots)[0]
